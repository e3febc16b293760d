"""What a scheduling policy decides, and the two plain ones."""

import math
from collections import abc
from dataclasses import dataclass

from llm_engine.scheduling.cache.manager import KVCacheManager
from llm_engine.scheduling.cost import StepCostModel, StepWork
from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import SlotTable
from llm_engine.scheduling.waiting import WaitingQueue
from llm_proto.request import Request


@dataclass(frozen=True)
class SchedulerState:
    """The scheduler's state. A policy only reads it."""

    table: SlotTable
    waiting: WaitingQueue
    blocks: KVCacheManager
    cost: StepCostModel
    budget: int  # the most tokens in a step
    chunk: int  # and of one sequence
    is_paced: bool  # whether a step may be cut short of that, since nobody chose the budget
    stages: int  # of the pipeline

    def starts(self, sequences: abc.Sequence[Sequence]) -> dict[Sequence, int]:
        """Where each prompt's computation would begin. Choices of one prompt compute it once."""
        size = self.blocks.block_size
        own = {id(sequence.tokens): sequence for sequence in reversed(sequences)}.values()
        return {s: max(self.blocks.cached_tokens(s), s.loadable(size) * size) for s in own}


class TokenBudget:
    """What is left of a step for prompts and then drafts, once each stream has its token."""

    seconds = math.inf  # that the whole step may take

    def __init__(self, tokens: int, is_whole: bool = False) -> None:
        self.tokens, self.is_whole = tokens, is_whole

    @property
    def spare_seconds(self) -> float:
        """What the step may take for work that nobody waits for, such as drafts."""
        return self.seconds

    def admits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start now."""
        return not self.is_whole or len(sequence.tokens) <= self.tokens

    def take(self, sequence: Sequence, start: int, wanted: int) -> int:
        """Grants at least one of the tokens that it wants, from position `start`."""
        count = min(wanted, self.tokens)
        self.tokens -= count
        return count

    def hurry(self) -> None:
        """What the step has so far should not wait for more."""


class FcfsPolicy:
    """By arrival, in steps that are as full as they can be. Other policies change parts of it."""

    needs_costs = False  # whether the step-cost model must be fitted before the first request
    needs_fairness = True  # whether a server must keep its order from holding up small calls
    is_whole = False  # whether all of a prompt must be in one step

    def __init__(self, view: SchedulerState) -> None:
        self.view = view

    def rank(self, request: Request, arrived: float) -> float:
        """Lower is served first and preempted last. Equals go by arrival."""
        return 0 if request.output is None else -0.5  # a stream should not pause for newcomers

    def check(self, sequences: abc.Sequence[Sequence], start: float) -> None:
        """Raise `Unavailable` to refuse a submission. The device is free from the time `start`."""

    def token_budget(self, streams: StepWork, start: float) -> TokenBudget:
        return TokenBudget(self.view.budget - streams.tokens, self.is_whole)

    def choose(
        self,
        line: list[Sequence],
        admitting: bool,
        plan: SchedulerOutput,
        token_budget: TokenBudget,
    ) -> Sequence:
        """Who gets tokens next. `line` has, by rank, those that run behind and the queue's first.

        While it is `admitting`, any other in the queue may be chosen too.
        """
        return line[0]

    def served(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        """Told of one that was chosen, and got tokens."""

    def make_room(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        """Told of one that was chosen, and found no slot or too few blocks."""

    def runs_ahead(self, plan: SchedulerOutput) -> bool:
        """Whether to plan the next step while this one runs."""
        return True

    def stopped(self, output_tokens: int) -> None:
        """Told of each sequence that ends before its limit."""


class PriorityPolicy(FcfsPolicy):
    def rank(self, request: Request, arrived: float) -> float:
        return request.priority + super().rank(request, arrived)


class UnchunkedPolicy(PriorityPolicy):
    """For embeddings that need all of a prompt's rows in one step."""

    is_whole = True
