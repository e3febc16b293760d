"""The memory tier."""

import mmap
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

_BOOKKEEPING = 512  # bytes of Python objects for each block
_READY_BYTES, _READY_BLOCKS = 2**27, 1024  # at most
POPULATE: int = getattr(mmap, "MAP_POPULATE", 0)
_MAP = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | POPULATE


@dataclass(eq=False, slots=True)
class StoredBlock:
    """A block's bytes in memory, with its key and digest."""

    key: bytes
    data: mmap.mmap  # a mapping of its own, so that what is freed leaves the process
    digest: bytes = b""
    due: float = 0.0  # from then on, a lookup has it offered to the other tiers again
    pins: int = 1  # it is neither evicted nor reused while it has any


class MemoryTier:
    """Keeps blocks in memory, and evicts the least recently used. Those being written count too."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = self.evictions = 0
        self._blocks: OrderedDict[bytes, StoredBlock] = OrderedDict()
        self._ready: list[mmap.mmap] = []  # resident, for new blocks of `_ready_size`
        self._ready_size = 0
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def touch(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in filter(self._blocks.__contains__, keys):
                self._blocks.move_to_end(key)

    def due(self, keys: Iterable[bytes], now: float) -> list[StoredBlock]:
        with self._lock:
            return [block for key in keys if (block := self._blocks.get(key)) and block.due <= now]

    def pin(self, key: bytes) -> StoredBlock | None:
        with self._lock:
            if block := self._blocks.get(key):
                block.pins += 1
            return block

    def allocate(self, key: bytes, size: int) -> StoredBlock | None:
        """Return a pinned block to fill, or None if there is no room beside the pinned ones."""
        with self._lock:
            if not self._ready:
                self._ready_size = size
            spare = self._ready.pop() if self._ready and size == self._ready_size else None
            while self._ready and self._room() < _cost(size):
                self._ready.pop()
            while self.used + _cost(size) > self.capacity:
                victim = next((block for block in self._blocks.values() if not block.pins), None)
                if victim is None or _cost(size) > self.capacity:
                    return None
                del self._blocks[victim.key]
                self.used, self.evictions = self.used - _cost(len(victim.data)), self.evictions + 1
                spare = victim.data if len(victim.data) == size else spare
            self.used += _cost(size)
        try:  # outside the lock, since new pages take longer than the copy into them
            return StoredBlock(key, spare or mmap.mmap(-1, size, _MAP))
        except OSError:
            with self._lock:
                self.used -= _cost(size)
            return None

    def prefault(self) -> None:
        """Map memory for the next blocks, in room that no block has. Call it now and then."""
        with suppress(OSError):
            while size := self._size_to_prefault():
                data = mmap.mmap(-1, size, _MAP)
                with self._lock:
                    if size == self._size_to_prefault():  # blocks may have come meanwhile
                        self._ready.append(data)

    def commit(self, block: StoredBlock) -> None:
        with self._lock:
            self._blocks.setdefault(block.key, block)

    def release(self, blocks: Iterable[StoredBlock]) -> None:
        with self._lock:
            for block in blocks:
                block.pins -= 1
                if not block.pins and self._blocks.get(block.key) is not block:
                    self.used -= _cost(len(block.data))

    def _room(self) -> int:
        return self.capacity - self.used - len(self._ready) * _cost(self._ready_size)

    def _size_to_prefault(self) -> int:
        """The size of one more mapping, or 0 if there are enough."""
        size, count = self._ready_size, len(self._ready) + 1
        fits = count <= _READY_BLOCKS and count * size <= _READY_BYTES
        return size if fits and _cost(size) <= self._room() else 0


def _cost(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE + _BOOKKEEPING
