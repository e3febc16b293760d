"""A stack of pre-norm transformer blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.attention import Attention
from llm_engine.layers.basic import AddNorm, Linear


@dataclass(frozen=True)
class Mlp:
    up: Linear  # with the activation
    down: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))


@dataclass(frozen=True)
class Block:
    attention_norm: AddNorm
    attention: Attention
    mlp_norm: AddNorm
    mlp: Mlp

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Returns its update unadded, so that the addition fuses with the next norm."""
        update = self.attention(self.attention_norm(residual, update), batch)
        return self.mlp(self.mlp_norm(residual, update))


@dataclass(frozen=True)
class Decoder:
    blocks: Sequence[Block]
    final_norm: AddNorm

    @cached_property
    def parameters(self) -> int:
        """The weights that multiply each token."""
        return sum(
            layer.matrix.parameters
            for block in self.blocks
            for layer in (block.attention.qkv, block.attention.output, block.mlp.up, block.mlp.down)
        )

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        for layer, block in enumerate(self.blocks):
            if layer in batch.taps:
                if update is not None:
                    self.final_norm.backend.add(residual, update)
                update = None
                self._tap(batch, layer, residual)
            update = block(residual, update, batch)
        hidden = self.final_norm(residual, update)
        self._tap(batch, len(self.blocks), hidden)
        return hidden

    def _tap(self, batch: Batch, layer: int, x: Tensor) -> None:
        if batch.features is not None:
            for tap, into in zip(batch.taps, batch.features.split(x.shape[1], dim=1), strict=True):
                if tap == layer:
                    self.final_norm.backend.put(into, x)
