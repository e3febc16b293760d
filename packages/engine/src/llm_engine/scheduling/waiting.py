"""The queue of requests that have no slot."""

import bisect
from collections.abc import Iterator

from llm_engine.scheduling.sequence import Sequence


class WaitingQueue:
    """Sorted by rank. A preempted sequence keeps its rank, and so goes back ahead of newer ones."""

    def __init__(self) -> None:
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    @property
    def first(self) -> Sequence:
        return self._sequences[0]

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._sequences, sequence)

    def move_to(self, other: "WaitingQueue") -> None:
        other._sequences, self._sequences = sorted(other._sequences + self._sequences), []

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[bisect.bisect_left(self._sequences, sequence)]
