"""How each kind of cache uses the prefix cache, for one group of layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from llm_engine.scheduling.cache.block_pool import NULL_BLOCK, BlockPool


class CacheManager(ABC):
    """One group's rules for hits, publishing and freeing. `KVCacheManager` combines the groups.

    `hashes` are those of a sequence's full blocks of tokens, and a `table` is its blocks here.
    """

    frees_behind = False  # whether `first_needed` can be above 0

    def __init__(self, pool: BlockPool, group: int, block_size: int) -> None:
        self.pool, self.group, self.block_size = pool, group, block_size

    @abstractmethod
    def hit_lengths(self, hashes: Sequence[bytes]) -> NDArray[np.bool_]:
        """Whether a sequence could resume after 0, 1, 2... blocks. Beyond the array, it cannot."""

    @abstractmethod
    def hit_blocks(self, hashes: Sequence[bytes]) -> list[int]:
        """The start of the table of a sequence that resumes after all of these blocks."""

    @abstractmethod
    def publish(self, table: list[int], hashes: Sequence[bytes], begin: int, tenant: str) -> None:
        """Offer what is final to other sequences. `hashes` start with that of the block `begin`."""

    def first_needed(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The first block that a sequence still needs, if it goes on from each position."""
        return np.zeros_like(positions)


class FullAttentionManager(CacheManager):
    """Manages a group that keeps every token's KV. A hit needs every block before its end."""

    def hit_lengths(self, hashes: Sequence[bytes]) -> NDArray[np.bool_]:
        found = takewhile(NULL_BLOCK.__ne__, self.pool.find(self.group, hashes))
        return np.ones(len(list(found)) + 1, np.bool_)

    def hit_blocks(self, hashes: Sequence[bytes]) -> list[int]:
        return list(self.pool.find(self.group, hashes))

    def publish(self, table: list[int], hashes: Sequence[bytes], begin: int, tenant: str) -> None:
        for index, digest in enumerate(hashes, begin):
            if table[index] != NULL_BLOCK:
                self.pool.publish(table[index], (self.group, digest), tenant)


class SlidingWindowManager(FullAttentionManager):
    """Manages a group with a sliding window. A hit needs only the next token's window."""

    frees_behind = True

    def __init__(self, pool: BlockPool, group: int, block_size: int, window: int) -> None:
        super().__init__(pool, group, block_size)
        self._window = window

    def hit_lengths(self, hashes: Sequence[bytes]) -> NDArray[np.bool_]:
        blocks = np.array([0, *self.pool.find(self.group, hashes)])
        misses = (blocks == NULL_BLOCK).cumsum()  # before each length
        lengths = np.arange(0, len(misses) * self.block_size, self.block_size)
        return np.asarray(misses == misses[self.first_needed(lengths)])

    def hit_blocks(self, hashes: Sequence[bytes]) -> list[int]:
        first = int(self.first_needed(np.array(len(hashes) * self.block_size)))
        return [NULL_BLOCK] * first + super().hit_blocks(hashes[first:])

    def first_needed(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.maximum(positions - (self._window - 1), 0) // self.block_size


class ChunkedAttentionManager(SlidingWindowManager):
    """Manages a group that attends within fixed chunks. A hit needs only the next token's chunk."""

    def first_needed(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return (positions - positions % self._window) // self.block_size
