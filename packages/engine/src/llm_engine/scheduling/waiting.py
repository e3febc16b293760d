"""The queue of requests that have no slot."""

import bisect
from collections.abc import Iterable, Iterator

from llm_engine.scheduling.sequence import Sequence


class WaitingQueue:
    """Sorted by rank. A preempted sequence keeps its rank, and so goes back ahead of newer ones."""

    def __init__(self) -> None:
        self._sequences: list[Sequence] = []
        self.aside: list[Sequence] = []  # sorted too; they are not in the queue for now
        self.chosen: set[Sequence] | None = None  # during an isolation, all others are put aside

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    @property
    def first(self) -> Sequence:
        return self._sequences[0]

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._place_of(sequence), sequence)

    def remove(self, sequence: Sequence) -> None:
        place = self._place_of(sequence)
        del place[bisect.bisect_left(place, sequence)]

    def choose(self, sequences: Iterable[Sequence]) -> None:
        """Before they are added: these may run during the present isolation."""
        if self.chosen is not None:
            self.chosen.update(sequences)

    def isolate(self) -> None:
        self._sequences, self.aside, self.chosen = [], sorted(self._sequences + self.aside), set()

    def end_isolation(self) -> None:
        self._sequences, self.aside, self.chosen = sorted(self._sequences + self.aside), [], None

    def _place_of(self, sequence: Sequence) -> list[Sequence]:
        return self._sequences if self.chosen is None or sequence in self.chosen else self.aside
