"""The one interface through which features take part in scheduling."""

from collections import abc

from llm_engine.scheduling.output import ModelRunnerOutput, SchedulerOutput
from llm_engine.scheduling.policy import TokenBudget
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import Indices
from llm_engine.scheduling.stats import SchedulerStats
from llm_proto.step import Step


class SchedulerPlugin:
    """Something that sequences need beside a slot and blocks. By default it is always there."""

    held: abc.Collection[Sequence] = ()  # those that it has taken from the queue

    @property
    def promised_slots(self) -> int:
        """Vacant ones that are kept for those that it holds."""
        return 0

    @property
    def is_busy(self) -> bool:
        """Whether it has blocks in use beside the steps, and will give them back by itself."""
        return False

    def extra_tokens(self, sequence: Sequence) -> int:
        """About how many tokens' worth of work it adds to a new sequence's prompt."""
        return 0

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

    def planned(self, plan: SchedulerOutput) -> None:
        """The plan's tokens are settled. It may add what the runner needs for them."""

    def extend(self, plan: SchedulerOutput, token_budget: TokenBudget) -> None:
        """After that, it may spend what is left of the step on guesses."""

    def settle(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> None:
        """Before a result is taken in, it must correct the counts that it guessed."""

    def collected(self, plan: SchedulerOutput, result: ModelRunnerOutput, step: Step) -> None:
        """It may add to the step. The plan's sequences still have their slots."""

    def report(self, stats: SchedulerStats) -> None:
        """It fills in its own counts."""
