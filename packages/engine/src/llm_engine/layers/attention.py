"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.backends.contract import Backend, Latent
from llm_engine.backends.parameters import Norm
from llm_engine.layers.basic import AddNorm, Linear, parameters_of


@dataclass(frozen=True)
class Attention:
    backend: Backend
    index: int  # among the model's attention layers
    shape: AttentionShape
    qkv: Linear
    output: Linear
    rotary: Tensor | None = None
    norms: tuple[Norm, Norm] | None = None  # of each query head and each key head

    @property
    def parameters(self) -> int:
        return parameters_of(self.qkv, self.output)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, cache = self.qkv(x, batch), batch.caches[self.index]
        queries = self.backend.rotate_and_store(qkv, batch, cache, self.rotary, self.norms)
        return self.output(self.backend.attention(queries, batch, cache), batch)


@dataclass(frozen=True)
class LatentAttention:
    """It never expands a key or a value: queries go into the latent space, and results come out."""

    backend: Backend
    index: int
    shape: AttentionShape
    shrink: tuple[Linear, AddNorm] | None  # before the queries
    queries: Linear
    compress: Linear  # to the latent, and the key's rotary part
    latent_norm: AddNorm
    absorb: Linear  # these two have a matrix for each head
    expand: Linear
    output: Linear
    rotary: Tensor

    @property
    def parameters(self) -> int:
        own = self.queries, self.compress, self.absorb, self.expand, self.output
        return parameters_of(self.shrink[0] if self.shrink else None, *own)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        queries = self.queries(
            self.shrink[1](self.shrink[0](x, batch)) if self.shrink else x, batch
        )
        compressed, size = self.compress(x, batch), self.shape.latent
        mixed = self.backend.latent_attention(
            Latent(self.absorb(queries), queries),
            Latent(self.latent_norm(compressed[:, :size]), compressed[:, size:]),
            batch,
            batch.caches[self.index],
            self.rotary,
        )
        return self.output(self.expand(mixed), batch)
