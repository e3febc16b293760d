"""What a scheduling policy decides, and the two plain ones."""

import math
from collections import abc
from dataclasses import dataclass

from llm_engine.scheduling.blocks import BlockTables
from llm_engine.scheduling.cost import StepCost, Work
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import SlotTable
from llm_engine.scheduling.waiting import WaitingQueue
from llm_proto.request import Request


@dataclass(frozen=True)
class View:
    """The scheduler's state. A policy only reads it."""

    table: SlotTable
    waiting: WaitingQueue
    blocks: BlockTables
    cost: StepCost
    budget: int  # the most tokens in a step
    chunk: int  # and of one sequence


class Allowance:
    """What is left of a step for prompts and then drafts, once each stream has its token."""

    seconds = math.inf  # that the whole step may take

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    @property
    def spare_seconds(self) -> float:
        """What the step may take for work that nobody waits for, such as drafts."""
        return self.seconds

    def admits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start now."""
        return True

    def take(self, sequence: Sequence, start: int, wanted: int) -> int:
        """Grants at least one of the tokens that it wants, from position `start`."""
        count = min(wanted, self.tokens)
        self.tokens -= count
        return count


class Fcfs:
    """By arrival, in steps that are as full as they can be. Other policies change parts of it."""

    needs_costs = False  # whether the step-cost model must be fitted before the first request

    def __init__(self, view: View) -> None:
        self.view = view

    def rank(self, request: Request, arrived: float) -> float:
        """Lower is served first and preempted last. Equals go by arrival."""
        return 0 if request.output is None else -0.5  # a stream should not pause for newcomers

    def check(self, sequences: abc.Sequence[Sequence], start: float) -> None:
        """Raise `Unavailable` to refuse a submission. The device is free from the time `start`."""

    def allowance(self, streams: Work, start: float) -> Allowance:
        return Allowance(self.view.budget - streams.tokens)

    def runs_ahead(self, seconds: float) -> bool:
        """Whether to plan the next step while one of this length runs."""
        return True

    def stopped(self, output_tokens: int) -> None:
        """Told of each sequence that ends before its limit."""


class Priority(Fcfs):
    def rank(self, request: Request, arrived: float) -> float:
        return request.priority + super().rank(request, arrived)


class Unchunked(Priority):
    """For embeddings that need all of a prompt's rows in one step."""

    def allowance(self, streams: Work, start: float) -> Allowance:
        return _Whole(self.view.budget - streams.tokens)


class _Whole(Allowance):
    def admits(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self.tokens
