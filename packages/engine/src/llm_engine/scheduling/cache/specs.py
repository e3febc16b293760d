"""What a layer keeps between steps, as the scheduler and the planner see it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from llm_engine.scheduling.cache.block_pool import BlockPool
from llm_engine.scheduling.cache.group_managers import (
    CacheManager,
    ChunkedAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)


@dataclass(frozen=True)
class CacheSpec(ABC):
    """Describes one layer's cache on one rank. Layers with equal specs can share a block table."""

    @abstractmethod
    def bytes_for(self, tokens: float) -> float:
        """The memory that a sequence of that length needs, not counting whole blocks."""

    @abstractmethod
    def block_bytes(self, block_size: int) -> int:
        """The bytes that the layer takes of one block."""

    @abstractmethod
    def blocks_for(self, tokens: int, block_size: int) -> int:
        """The length of the block table of a sequence with that many tokens."""

    @abstractmethod
    def manager(self, pool: BlockPool, group: int, block_size: int) -> CacheManager:
        """Make the manager that finds, publishes and frees the blocks of a group of such layers."""

    def keeping_all(self) -> "CacheSpec":
        """The spec of the same cache, if it never freed a block before its sequence ends."""
        return self


@dataclass(frozen=True)
class FullAttentionSpec(CacheSpec):
    """The keys and values of every token. A sequence can resume at the end of any block."""

    token_bytes: int
    shards: int = 1  # under context parallelism, a rank keeps one position in so many

    def bytes_for(self, tokens: float) -> float:
        return self.token_bytes * tokens / self.shards

    def block_bytes(self, block_size: int) -> int:
        return self.token_bytes * block_size // self.shards

    def blocks_for(self, tokens: int, block_size: int) -> int:
        return -(-tokens // block_size)

    def manager(self, pool: BlockPool, group: int, block_size: int) -> CacheManager:
        return FullAttentionManager(pool, group, block_size)


@dataclass(frozen=True)
class MLASpec(FullAttentionSpec):
    """The cache of latent attention: one latent a token, which all heads share as key and value."""


@dataclass(frozen=True, kw_only=True)
class SlidingWindowSpec(FullAttentionSpec):
    """The keys and values of the last tokens. A sequence can resume where its window is cached."""

    window: int  # a query sees this many keys, its own included

    def bytes_for(self, tokens: float) -> float:
        return super().bytes_for(min(tokens, self.window))

    def manager(self, pool: BlockPool, group: int, block_size: int) -> CacheManager:
        return SlidingWindowManager(pool, group, block_size, self.window)

    def keeping_all(self) -> CacheSpec:
        return FullAttentionSpec(self.token_bytes, self.shards)


@dataclass(frozen=True, kw_only=True)
class ChunkedAttentionSpec(SlidingWindowSpec):
    """The keys and values of the tokens since the last multiple of `window`."""

    def manager(self, pool: BlockPool, group: int, block_size: int) -> CacheManager:
        return ChunkedAttentionManager(pool, group, block_size, self.window)


@dataclass(frozen=True)
class CrossAttentionSpec(FullAttentionSpec):
    """The keys and values of an encoder's results. They are written once, and never grow.

    Its tokens are those of the encoder's input, and `CrossAttentionRuns` has its blocks.
    """
