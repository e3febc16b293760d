"""The blocks of a KV pool in host memory, which other programs want too."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import structlog
from torch import Tensor

from llm_engine.backends import host
from llm_engine.scheduling.cache.block_pool import BlockPool

log = structlog.get_logger()

_BYTES_BETWEEN_LOOKS = 2**25
_LEAST_LOOKS = 16  # while the pool fills
_MOST_GIVEN_BACK = 2**30  # bytes at one look, since the steps wait for it
_MOST_PREFAULTED, _PREFAULT_SLICE = 2**28, 2**22  # bytes


class HostBlockPool(BlockPool):
    """A block pool whose prefix cache follows the free memory, unless it has a `limit` in bytes.

    The cache may grow while it is smaller than what is still free. So one engine takes at most half
    of the memory, and n engines that know nothing of each other still leave one part in n + 1.
    A cache of over twice what is free gives memory back.
    """

    def __init__(self, tensors: Sequence[Tensor], ranks: int, limit: int | None) -> None:
        """`tensors` are the pool on this one of the `ranks`, each uint8 [blocks, page]."""
        self._tensors, self._ranks, self._is_fixed = tensors, ranks, limit is not None
        self._block_bytes = sum(tensor.shape[1] for tensor in tensors)
        super().__init__(len(tensors[0]), (limit or 0) // self._block_bytes)
        self._given_back: list[int] = []  # untouched again
        self._until_look = 0  # blocks

    def follow_free_memory(self) -> None:
        """Look at the free memory, set the cache's limit by it, and give back what is too much."""
        self._until_look = min(self._blocks_in(_BYTES_BETWEEN_LOOKS), self.size // _LEAST_LOOKS)
        if self._is_fixed:
            return
        try:
            free = host.free_physical_memory() // (self._block_bytes * self._ranks)
        except OSError:  # too many open files, perhaps; the last limit holds
            return
        self.max_idle = (self._spare + free) // 2
        # The other ranks' pages are out of reach, so evicting would free too little.
        if self._spare > 2 * free and self._ranks == 1 and host.CAN_ADVISE:
            self._give_back(min(self._spare - self.max_idle, self._blocks_in(_MOST_GIVEN_BACK)))

    def prefault(self, blocks: int) -> bool:
        """Work for a few milliseconds towards so many empty, resident blocks. False once done.

        A copy into untouched memory takes several times as long as the copy alone. These blocks
        count towards the cache's limit.
        """
        missing = min(blocks, self._blocks_in(_MOST_PREFAULTED)) - len(self._empty)
        room = min(self.max_idle - self._spare, self._untouched, self._blocks_in(_PREFAULT_SLICE))
        touched = [self._touch() for _ in range(min(missing, room))]
        self._empty[:0] = reversed(touched)
        self._advise(host.prefault, touched)
        return bool(touched)

    @property
    def _untouched(self) -> int:
        return super()._untouched + len(self._given_back)

    def _replenish(self) -> None:
        self._until_look -= 1
        if self._until_look <= 0:
            self.follow_free_memory()
        if not self._empty:
            super()._replenish()

    def _touch(self) -> int:
        return self._given_back.pop() if self._given_back else super()._touch()

    def _give_back(self, count: int) -> None:
        while len(self._empty) < count:
            self._evict()
        blocks = [self._empty.pop() for _ in range(count)]
        self._advise(host.discard, blocks)
        self._given_back += sorted(blocks, reverse=True)
        log.info("the prefix cache gave memory back", bytes=count * self._block_bytes)

    def _blocks_in(self, size: int) -> int:
        return math.ceil(size / self._block_bytes)

    def _advise(self, advise: Callable[[int, int], None], blocks: list[int]) -> None:
        """Call `advise` with the address and size of each run of these blocks, in each tensor."""
        ordered = np.sort(blocks)
        for run in filter(len, np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)):
            for tensor in self._tensors:
                page = tensor.shape[1]
                advise(tensor.data_ptr() + int(run[0]) * page, len(run) * page)
