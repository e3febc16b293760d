"""Gemma 4's block, with its per-layer embedding and its mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.elementwise import multiply
from llm_engine.layers.basic import AddNorm, Embedding, Linear, parameters_of, scaled
from llm_engine.layers.decoder import Block
from llm_engine.layers.mlp import Mixture


@dataclass(frozen=True)
class PerLayerEmbedding:
    """A sublayer that gates a narrow embedding of each token into the residual stream.

    That embedding is a row of the layer's own table, plus a projection of `Batch.embeddings`.
    """

    table: Embedding
    projection: Linear
    projection_norm: AddNorm
    gate: Linear  # with the activation
    output: Linear
    output_norm: AddNorm
    _multiply: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_multiply", multiply.bind(self.gate.backend))

    @property
    def parameters(self) -> int:
        return parameters_of(self.projection, self.gate, self.output)

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        assert batch.embeddings is not None
        backend, own = self.gate.backend, self.table.lookup(batch.token_ids)
        backend.add(own, self.projection_norm(self.projection(batch.embeddings)))
        gates = self.gate(backend.join([residual]), batch)
        self._multiply(gates, own)
        return self.output_norm(self.output(gates, batch))


@dataclass(frozen=True, kw_only=True)
class NormedMixture(Mixture):
    """Experts beside a shared network. Each of the two has norms of its own, as has the router."""

    router_norm: AddNorm
    before_experts: AddNorm
    after_experts: AddNorm
    after_shared: AddNorm

    def of_stream(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """`x` is the shared network's input, and the rest read the residual stream."""
        assert self.shared is not None
        logits = self.router(self.router_norm(residual), batch)
        routed = self.routed(self.before_experts(residual), logits, batch)
        out = self.after_experts(self.experts.down.group.sum(routed))
        self.router.backend.add(out, self.after_shared(self.shared(x, batch)))
        return out


@dataclass(frozen=True, kw_only=True)
class Gemma4Block(Block):
    """A block that may end with a per-layer embedding, and then scales the whole stream."""

    embedding: PerLayerEmbedding | None
    scalar: float  # the weight of the block's last norm has it too, for the update

    @property
    def parameters(self) -> int:
        return super().parameters + (self.embedding.parameters if self.embedding else 0)

    @property
    def table(self) -> Embedding | None:
        return self.embedding.table if self.embedding else None

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        backend, update = self.attention.backend, super().__call__(residual, update, batch)
        if self.embedding is not None:
            backend.add(residual, update)
            update = self.embedding(residual, batch)
        scaled(backend, self.scalar, residual)
        return update

    def feed_forward(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        if isinstance(self.mlp, NormedMixture):
            return self.mlp.of_stream(x, residual, batch)
        return super().feed_forward(x, residual, batch)
