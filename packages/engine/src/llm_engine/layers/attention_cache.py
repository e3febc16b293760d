"""The keys and values that an attention layer keeps."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, LayerCache
from llm_engine.backends.contract import Backend
from llm_engine.layers.mixer import Cache, Mixer
from llm_engine.scheduling.cache.specs import (
    CacheSpec,
    ChunkedAttentionSpec,
    FullAttentionSpec,
    MLASpec,
    SlidingWindowSpec,
)


@dataclass(frozen=True)
class AttentionCache(Cache):
    """Paged keys and values, or latents, in the backend's `cache_dtype`."""

    backend: Backend
    shape: AttentionShape

    @property
    def spec(self) -> CacheSpec:
        shape = self.shape
        token_bytes = shape.width * self.backend.kv_dtype.itemsize
        if shape.window:
            kind = ChunkedAttentionSpec if shape.is_chunked else SlidingWindowSpec
            return kind(token_bytes, shape.shards, window=shape.window)
        return (MLASpec if shape.latent else FullAttentionSpec)(token_bytes, shape.shards)

    def allocate(self, blocks: int, block_size: int) -> Tensor:
        return self.backend.allocate_kv(self.shape, blocks, block_size // self.shape.shards)

    def view(self, blocks: Tensor, block_table: Tensor, block_size: int) -> LayerCache:
        own_size = block_size // self.shape.shards  # the positions of a block that this rank keeps
        typed = blocks.view(self.backend.cache_dtype(self.shape))
        return LayerCache(self.shape, own_size, typed, block_table)


def attention_shapes(caches: Iterable[Cache]) -> list[AttentionShape]:
    """Returns the shapes of the caches that are attention's."""
    return [cache.shape for cache in caches if isinstance(cache, AttentionCache)]


def attended_shapes(mixer: Mixer) -> list[AttentionShape]:
    """Returns the shapes by which to count a mixer's attention's work."""
    return [*mixer.attended] or attention_shapes(mixer.caches)
