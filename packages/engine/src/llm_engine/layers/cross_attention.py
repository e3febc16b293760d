"""Attention to an encoder's results, and the decoder block that has it."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.attention import rotate_and_store
from llm_engine.backends.parameters import HeadOptions
from llm_engine.layers.attention import Attention
from llm_engine.layers.attention_cache import AttentionCache
from llm_engine.layers.basic import AddNorm, Linear
from llm_engine.layers.decoder import Block
from llm_engine.layers.mixer import Cache
from llm_engine.scheduling.cache.specs import CacheSpec, CrossAttentionSpec

_ONLY_QUERIES = HeadOptions(has_keys=False)


@dataclass(frozen=True)
class CrossAttentionCache(AttentionCache):
    """The paged keys and values of an encoder's results."""

    @property
    def spec(self) -> CacheSpec:
        return CrossAttentionSpec(self.shape.width * self.backend.kv_dtype.itemsize)


@dataclass(frozen=True)
class CrossAttention(Attention):
    """Attention from each token to all of its sequence's encoded input. `qkv` has only queries."""

    options: HeadOptions = _ONLY_QUERIES
    keys_and_values: Linear = field(kw_only=True)

    @property
    def caches(self) -> tuple[Cache, ...]:
        return (CrossAttentionCache(self.backend, self.shape),)

    def store(self, states: Tensor, batch: Batch) -> None:
        """Writes the keys and values of an encoder's results to the batch's slots and positions."""
        cache = replace(batch.caches[self.index], shape=replace(self.shape, heads=0))
        entries = self.keys_and_values(states, batch)
        rotate_and_store.bind(self.backend)(entries, batch, cache, None, None)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return super().__call__(x, replace(batch, key_counts=batch.encoder_lengths))


@dataclass(frozen=True, kw_only=True)
class CrossAttentionBlock(Block):
    """A decoder block with cross-attention between its self-attention and its network."""

    cross_norm: AddNorm
    cross: CrossAttention

    def __post_init__(self) -> None:
        index = self.attention.index + len(self.attention.caches)
        object.__setattr__(self, "cross", replace(self.cross, index=index))

    @property
    def caches(self) -> tuple[Cache, ...]:
        return super().caches + self.cross.caches

    @property
    def parameters(self) -> int:
        return super().parameters + self.cross.parameters

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        assert self.attention_norm
        assert self.mlp_norm
        update = self.attention(self.attention_norm(residual, update), batch)
        update = self.cross(self.cross_norm(residual, update), batch)
        return self.feed_forward(self.mlp_norm(residual, update), residual, batch)
