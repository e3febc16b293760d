"""A stack of pre-norm transformer blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.groups import ALONE, Group
from llm_engine.layers.basic import AddNorm, Embedding
from llm_engine.layers.mixer import Cache, Mixer
from llm_engine.layers.mlp import Mixture, Mlp


@dataclass(frozen=True)
class Block:
    """A transformer block: a mixer and a feed-forward network, each after a norm.

    It may lack one of the two, and then lacks its norm too. A missing mixer is a `NoMixer`.
    """

    attention_norm: AddNorm | None
    attention: Mixer
    mlp_norm: AddNorm | None = None
    mlp: Mlp | Mixture | None = None
    # Some families scale or normalize the two updates.
    after_attention: Callable[[Tensor], Tensor] = lambda x: x
    after_mlp: Callable[[Tensor], Tensor] = lambda x: x

    @property
    def caches(self) -> tuple[Cache, ...]:
        return self.attention.caches

    @property
    def parameters(self) -> int:
        """The weights that multiply each token."""
        return self.attention.parameters + (self.mlp.parameters if self.mlp else 0)

    @property
    def table(self) -> Embedding | None:
        """Its own embedding of the tokens, if it has one."""
        return None

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Returns its update unadded, so that the addition fuses with the next norm."""
        if self.attention_norm:
            x = self.attention_norm(residual, update)
            update = self.after_attention(self.attention(x, batch))
        if self.mlp_norm and self.mlp:
            x = self.mlp_norm(residual, update)
            update = self.after_mlp(self.feed_forward(x, residual, batch))
        assert update is not None
        return update

    def feed_forward(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """Returns the second update. `x` is the norm of `residual`."""
        assert self.mlp is not None
        return self.mlp(x, batch)


@dataclass(frozen=True)
class Decoder:
    """The blocks that this pipeline stage has, and the final norm."""

    blocks: Sequence[Block]
    final_norm: AddNorm
    pipeline: Group = ALONE  # each of its ranks has some of the blocks, in order
    keeps_embeddings: bool = False  # whether its blocks read `Batch.embeddings`

    @cached_property
    def parameters(self) -> int:
        """The weights that multiply each token."""
        return sum(block.parameters for block in self.blocks)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Runs the blocks. Only the last stage of a pipeline returns the hidden states."""
        backend, passed = self.final_norm.backend, [residual]  # from stage to stage
        if self.keeps_embeddings:
            passed.append(backend.join([residual], is_residual=True))
        if self.pipeline.rank > 0:
            for each in passed:
                self.pipeline.receive(each)
            update = None
        if self.keeps_embeddings:
            batch = replace(batch, embeddings=backend.join(passed[1:]))
        for layer, block in enumerate(self.blocks):
            if layer in batch.taps:
                if update is not None:
                    backend.add(residual, update)
                update = None
                self._tap(batch, layer, residual)
            update = block(residual, update, batch)
        if self.pipeline.rank < self.pipeline.size - 1:
            assert update is not None
            backend.add(residual, update)
            for each in passed:
                self.pipeline.send(each)
            return residual
        hidden = self.final_norm(residual, update)
        self._tap(batch, len(self.blocks), hidden)
        return hidden

    def _tap(self, batch: Batch, layer: int, x: Tensor) -> None:
        if batch.features is not None:
            for tap, into in zip(batch.taps, batch.features.split(x.shape[1], dim=1), strict=True):
                if tap == layer:
                    self.final_norm.backend.put(into, x)
