"""Self-attention over the paged KV cache."""

from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.backends.contract import Backend, Norm
from llm_engine.layers.basic import Linear


@dataclass(frozen=True)
class Attention:
    backend: Backend
    index: int  # among the model's attention layers
    shape: AttentionShape
    qkv: Linear
    output: Linear
    rotary: Tensor | None = None
    norms: tuple[Norm, Norm] | None = None  # of each query head and each key head

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, cache = self.qkv(x), batch.caches[self.index]
        queries = self.backend.rotate_and_store(qkv, batch, cache, self.rotary, self.norms)
        return self.output(self.backend.attention(queries, batch, cache))
