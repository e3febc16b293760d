"""The queue of requests that have no slot, and the policies that order it."""

import bisect
from collections.abc import Callable

from llm_engine.scheduling.sequence import Sequence
from llm_proto.request import Request

# A policy gives a request's class. Within a class, requests go by arrival.
POLICIES: dict[str, Callable[[Request], int]] = {
    "fcfs": lambda request: 0,
    "priority": lambda request: request.priority,
}


class WaitingQueue:
    """Sorted by rank. A preempted sequence keeps its rank, and so goes back ahead of newer ones."""

    def __init__(self) -> None:
        self._sequences: list[Sequence] = []

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def first(self) -> Sequence:
        return self._sequences[0]

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._sequences, sequence)

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[bisect.bisect_left(self._sequences, sequence)]
