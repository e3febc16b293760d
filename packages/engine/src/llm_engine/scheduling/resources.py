"""The one interface through which features take part in scheduling."""

from collections import abc

from llm_engine.scheduling.plan import Plan, Result
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import Indices
from llm_proto.step import Step


class Resource:
    """Something that sequences need beside a slot and blocks. By default it is always there."""

    held: abc.Collection[Sequence] = ()  # those that it has taken from the queue

    def ready(self, sequence: Sequence) -> bool:
        """Asked of the next to be admitted. If not, it holds the sequence, and queues it again."""
        return True

    def reserve(self, sequence: Sequence, slot: int) -> None:
        """It has been admitted."""

    def due(self, slots: Indices) -> Indices:
        """Which of these running sequences may be in the next step."""
        return slots

    def limit(self, sequence: Sequence, start: int, count: int) -> int:
        """How many of these tokens may join the step. It allows some to a step's first."""
        return count

    def release(self, sequence: Sequence) -> None:
        """It is about to give up its slot, or was aborted while it had none."""

    def reclaim(self) -> bool:
        """The pool is short. Give blocks back soon, and say whether any are on their way."""
        return False

    def published(self, sequence: Sequence, end: int, step: int) -> None:
        """Its blocks up to `end` are final, and will be computed once that step is."""

    def planned(self, plan: Plan) -> None:
        """It may add to the plan."""

    def collected(self, plan: Plan, result: Result, step: Step) -> None:
        """It may add to the step. The plan's sequences still have their slots."""
