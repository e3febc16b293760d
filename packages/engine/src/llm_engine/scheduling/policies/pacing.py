"""Sizes a step by its predicted time, since every stream and every newcomer waits for it."""

import math
from functools import cached_property

from llm_engine.scheduling.budget import TokenBudget
from llm_engine.scheduling.cost import StepWork
from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.state import SchedulerState

_BRIEF = 0.02  # seconds; a step is never cut to less
_SLOWDOWN = 10  # times the streams' own step, which a step with prompts may take
_CPU_CHUNK = 512  # tokens that make good use of one read of the weights, on a CPU
_LEAST = 8  # prompts get at least one part in so many of a full chunk
# From this length, and this much more for each sequence, planning takes under 2% of a step.
_LONG_STEP, _FOR_EACH = 0.025, 2e-4


def is_long(plan: SchedulerOutput) -> bool:
    """Whether a step has prompts or a drafter's passes, and a newcomer should not wait for two."""
    is_short = plan.is_typical and 0 < plan.seconds < _LONG_STEP + _FOR_EACH * len(plan)
    return not is_short and bool(plan.counts.max() > 1 or plan.work.passes)


class PacedBudget(TokenBudget):
    """A token budget that also limits the step's predicted time.

    Prompts get the time that a full chunk takes at the start of one, or less beside streams.

    How many tokens pay for a read of the weights depends on the device, and hardly on the model. So
    a full chunk is a number of tokens, and the step-cost model only has to say what else takes as
    long: fewer tokens deep in a prompt, or with their logprobs. Even a young model can do that.
    """

    def __init__(self, state: SchedulerState, streams: StepWork, whole_prompts: bool) -> None:
        super().__init__(state.budget - streams.tokens, whole_prompts)
        self._state, self._streams, self._work = state, streams, streams
        # 512 on a CPU, 1,024 on a GPU and 2,048 on a large one.
        self._full = math.isqrt(_CPU_CHUNK * state.budget)
        self._owed = self._full // _LEAST  # whatever the time

    def admits(self, sequence: Sequence) -> bool:
        length = len(sequence.tokens)
        if not self.whole_prompts or length > self.tokens:
            return super().admits(sequence)
        return self._owed > 0 or self._room(sequence, 0, length) == length

    def take(self, sequence: Sequence, start: int, wanted: int) -> int:
        count = wanted if self.whole_prompts else max(self._room(sequence, start, wanted), 1)
        self._work = self._work.plus(start, count, sequence.scores_prompt)
        self._owed -= count
        self.tokens = 0 if count < wanted else self.tokens - count
        return count

    def hurry(self) -> None:
        self._limit, self._owed = _BRIEF, 0
        if not 0 < self._state.cost.predict(self._work.plus(0, 1)) < _BRIEF:
            self.tokens = 0

    def _room(self, sequence: Sequence, start: int, wanted: int) -> int:
        """How many of the `wanted` tokens fit the time limit, or are owed in spite of it."""
        most = min(wanted, self.tokens)
        if not self._state.cost.predict(self._work.plus(0, 1)):  # no step has run yet
            fitting = self._full - (self._work.tokens - self._streams.tokens)
        else:
            scored = sequence.scores_prompt
            fitting = self._state.cost.most_tokens(self._work, start, most, self._limit, scored)
        return min(most, max(fitting, self._owed))

    @cached_property
    def _limit(self) -> float:
        """The seconds that the step may take. A step of streams alone never asks."""
        table, predict = self._state.table, self._state.cost.predict
        seconds = predict(self._streams.plus(0, self._full))
        # In a pipeline, the streams may all be in other stages.
        if self._streams.tokens or table.behind(table.streaming()).any():
            seconds = min(seconds, _SLOWDOWN * predict(self._streams.plus(0, 1)))
        return max(seconds, _BRIEF)
