"""What a scheduling policy decides, and the two plain ones."""

from collections import abc

from llm_engine.scheduling.budget import TokenBudget
from llm_engine.scheduling.cost import StepWork
from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.state import SchedulerState
from llm_proto.request import Request


class FcfsPolicy:
    """Serves by arrival, in steps that are as full as can be. Other policies override parts."""

    needs_costs = False  # whether the step-cost model must be fitted before the first request
    needs_fairness = True  # whether a server must wrap it in a `FairPolicy`
    whole_prompts = False  # whether all of a prompt must be in one step

    def __init__(self, state: SchedulerState) -> None:
        self.state = state

    def rank(self, request: Request, arrived: float) -> float:
        """A request's urgency. Lower is served first and preempted last; equals go by arrival."""
        return 0 if request.output is None else -0.5  # a stream should not pause for newcomers

    def check(self, sequences: abc.Sequence[Sequence], start: float) -> None:
        """Raise `Unavailable` to refuse a submission. The device is free from the time `start`."""

    def token_budget(self, streams: StepWork, start: float) -> TokenBudget:
        """The budget of a step that begins at the time `start`, and already has its `streams`."""
        return TokenBudget(self.state.budget - streams.tokens, self.whole_prompts)

    def choose(
        self,
        ranked: list[Sequence],
        admitting: bool,
        plan: SchedulerOutput,
        token_budget: TokenBudget,
    ) -> Sequence:
        """Pick the sequence that gets tokens next.

        `ranked` has the running sequences that are behind, and the queue's first. While the
        scheduler is `admitting`, any other in the queue may be chosen too.
        """
        return ranked[0]

    def served(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        """Called when a chosen sequence has got tokens."""

    def make_room(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        """Called when a chosen sequence has found no slot, or too few blocks."""

    def runs_ahead(self, plan: SchedulerOutput) -> bool:
        """Whether to plan the next step while this one runs."""
        return True

    def stopped(self, output_tokens: int) -> None:
        """Called for each sequence that ends before its length limit."""


class PriorityPolicy(FcfsPolicy):
    """Serves by the requests' `priority`, lowest first, and then by arrival."""

    def rank(self, request: Request, arrived: float) -> float:
        return request.priority + super().rank(request, arrived)


class UnchunkedPolicy(PriorityPolicy):
    """Never chunks a prompt, for tasks that need all of its rows in one step."""

    whole_prompts = True
