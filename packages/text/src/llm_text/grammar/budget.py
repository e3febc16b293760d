"""The refusal of a constraint, and the limit on the work of turning one into a grammar."""

from collections.abc import Hashable

MAX_STEPS = 130_000  # a step takes some microseconds


class Unenforceable(Exception):
    """A part of a constraint that no grammar can enforce, with the cause."""

    def __init__(self, keyword: str, cause: str) -> None:
        super().__init__(f"{keyword}: {cause}")
        self.keyword = keyword


class Budget:
    """Counts steps of work, since a small schema can stand for a huge grammar.

    It does not count time: a request must get the same grammar on every machine.
    """

    def __init__(self, steps: int = MAX_STEPS) -> None:
        self._steps = steps
        self.spent = 0
        self._paid: set[Hashable] = set()

    def spend(self, steps: int = 1) -> None:
        self.spent += steps
        if self.spent > self._steps:
            raise Unenforceable("size", f"its grammar takes over {self._steps:,} steps to build")

    def spend_once(self, work: Hashable, steps: int) -> None:
        """Charge for work whose result is cached, whether or not an earlier request has done it."""
        if work not in self._paid:
            self._paid.add(work)
            self.spend(steps)
