"""The queue of requests that have no slot."""

import bisect
from collections.abc import Iterable, Iterator

from llm_engine.scheduling.sequence import Sequence, smallest_first


class WaitingQueue:
    """The sequences that wait for a slot, sorted by rank.

    A preempted sequence keeps its rank, and so goes back ahead of newer ones.
    """

    def __init__(self) -> None:
        self._sequences: list[Sequence] = []
        self._by_size: list[Sequence] = []  # the same ones
        self.aside: list[Sequence] = []  # sorted too; they are not in the queue for now
        self.chosen: set[Sequence] | None = None  # during an isolation, all others are put aside

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    @property
    def first(self) -> Sequence:
        return self._sequences[0]

    @property
    def smallest(self) -> Sequence:
        """The first sequence of the smallest submission, among the most urgent."""
        return self._by_size[0]

    def add(self, sequence: Sequence) -> None:
        bisect.insort(place := self._place_of(sequence), sequence)
        if place is self._sequences:
            bisect.insort(self._by_size, sequence, key=smallest_first)

    def remove(self, sequence: Sequence) -> None:
        place = self._place_of(sequence)
        del place[bisect.bisect_left(place, sequence)]
        if place is self._sequences:
            index = bisect.bisect_left(self._by_size, smallest_first(sequence), key=smallest_first)
            del self._by_size[index]

    def choose(self, sequences: Iterable[Sequence]) -> None:
        """Let these sequences run during the present isolation. Call it before they are added."""
        if self.chosen is not None:
            self.chosen.update(sequences)

    def isolate(self) -> None:
        """Put all sequences aside until `end_isolation`, so that only the chosen ones run."""
        self._sequences, self.aside, self.chosen = [], sorted(self._sequences + self.aside), set()
        self._by_size = []

    def end_isolation(self) -> None:
        self._sequences, self.aside, self.chosen = sorted(self._sequences + self.aside), [], None
        self._by_size = sorted(self._sequences, key=smallest_first)

    def _place_of(self, sequence: Sequence) -> list[Sequence]:
        return self._sequences if self.chosen is None or sequence in self.chosen else self.aside
