"""Latent attention over only the positions that an indexer chooses (DeepSeek Sparse Attention)."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.backends.ops.sparse import Indexing, choose_positions, sparse_latent_attention
from llm_engine.layers.attention import LatentAttention
from llm_engine.layers.basic import AddNorm, Linear, parameters_of
from llm_engine.layers.mixer import Cache, Mixer


class Indexer(NamedTuple):
    """The small attention whose scores choose positions. Every rank has all of it.

    Its keys are narrower than a latent. So a few indexers share one cache of a latent's size, and
    the pool keeps one size of page and one block table.
    """

    queries: Linear  # of the attention's shrunk input
    keys: Linear
    key_norm: AddNorm
    weights: Linear  # of its heads
    indexing: Indexing
    ahead: int  # so many layers later comes the one that declares its cache


@dataclass
class Choice:
    """The positions that a layer leaves for the next, within a step."""

    positions: Tensor | None = None


@dataclass(frozen=True)
class SparseAttention(Mixer):
    """Latent attention over its indexer's choice, or with no indexer, over the last layer's."""

    attention: LatentAttention  # its weights
    indexer: Indexer | None
    count: int  # of the positions that are chosen
    choice: Choice
    is_reused: bool  # whether the next layer has no indexer
    _choose: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _attend: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_choose", choose_positions.bind(self.backend))
        object.__setattr__(self, "_attend", sparse_latent_attention.bind(self.backend))

    @property
    def caches(self) -> tuple[Cache, ...]:
        has_keys = self.indexer is not None and self.indexer.ahead == 0
        return self.attention.caches * (1 + has_keys)

    @property
    def attended(self) -> tuple[AttentionShape, ...]:
        """It takes as long as a window of `count`. An indexer has keys, and hardly a value."""
        chosen = replace(self.attention.shape, window=self.count)
        if (own := self.indexer) is None:
            return (chosen,)
        return chosen, AttentionShape(own.weights.outputs, 1, own.indexing.key_size, 1, latent=1)

    @property
    def parameters(self) -> int:
        own = (part for part in self.indexer or () if isinstance(part, Linear))
        return self.attention.parameters + parameters_of(*own)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        attention, chosen = self.attention, self.choice.positions
        shrunk, rotary = attention.shrunk(x, batch), attention.rotary
        if (own := self.indexer) is not None:
            keys, cache = own.key_norm(own.keys(x, batch)), batch.caches[self.index + own.ahead + 1]
            queries, weights = own.queries(shrunk, batch), own.weights(x, batch)
            chosen = self._choose(queries, keys, weights, batch, cache, rotary, own.indexing)
        assert chosen is not None
        self.choice.positions = chosen if self.is_reused else None
        rest = batch, batch.caches[self.index], rotary, chosen
        mixed = self._attend(*attention.latents(x, shrunk, batch), *rest)
        return attention.output(attention.expand(mixed), batch)
