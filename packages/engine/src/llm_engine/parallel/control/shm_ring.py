"""Rank 0 writes a message once, in shared memory, for all the ranks of its node."""

from collections.abc import Collection

from llm_engine.backends.shared_memory import SharedMemorySegment
from llm_engine.parallel.control.messages import ShmRingNotice

_MOST_RANKS = 1024
_MARKS = 8 * _MOST_RANKS
RING_BYTES = _MARKS + 2**23


class ShmRingBuffer:
    """A ring of messages in shared memory, with one writer and many readers.

    Readers hear of a message through their links, so that they sleep and need not poll.
    """

    def __init__(self, segment: SharedMemorySegment) -> None:
        self._segment = segment
        self._read = segment.memory[:_MARKS].cast("q")  # by rank: how far it has come
        self._data = segment.memory[_MARKS:]
        self._written = 0

    def write(self, data: bytes, readers: Collection[int]) -> ShmRingNotice | None:
        """Write a message and return its place, or None if a slow reader leaves no room."""
        start, room = self._written, len(self._data)
        if start % room + len(data) > room:
            start += -start % room
        behind = min(self._read[rank] for rank in readers)
        if len(data) > room or (behind < self._written and start + len(data) - behind > room):
            return None
        self._data[start % room :][: len(data)] = data
        self._written = start + len(data)
        return ShmRingNotice(start, len(data))

    def read(self, where: ShmRingNotice, rank: int) -> bytes:
        data = bytes(self._data[where.start % len(self._data) :][: where.size])
        self._read[rank] = where.start + where.size
        return data
