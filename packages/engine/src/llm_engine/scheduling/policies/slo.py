"""The policy that aims at goodput: requests served within their latency bounds."""

import heapq
import itertools
import math
from collections import abc

import numpy as np

from llm_engine.scheduling.budget import TokenBudget
from llm_engine.scheduling.cost import StepWork
from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.policies.base import FcfsPolicy
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import Indices
from llm_engine.scheduling.state import SchedulerState
from llm_proto.errors import Unavailable
from llm_proto.request import UNBOUNDED, Request

_PATIENCE = 30.0  # seconds after which a request with no TTFT bound goes before any newcomer
_LONG_STEP = 0.03  # seconds; beside these, planning takes too little time to be worth hiding
_STEPS_PER_TTFT = 4  # a newcomer waits for the step under way, so that gets only part of a bound
_REMEMBER = 60.0  # seconds for which a TTFT bound keeps the steps short
_LEAST_PREFILL = 1.15  # times its streams' own cost, a step may always take
_HEADROOM, _MANY_STEPS = 1.1, 8  # for the more urgent ones that will overtake a long prompt
_USUAL_OUTPUT = 512  # tokens, at the most
_IDLE_GRACE = 1.5  # on the bounds, when trying costs nobody anything


class SloPolicy(FcfsPolicy):
    """Serves least slack first, in steps that keep every stream's TPOT, and refuses the rest.

    A request's slack is the time left to its TTFT bound. So its rank never changes, it rises as it
    waits, and nothing starves. Taking its own prefill time off the slack would make prompts take
    turns, and the choices of one prompt would each compute it.
    """

    needs_costs, needs_fairness = True, False

    def __init__(self, state: SchedulerState) -> None:
        super().__init__(state)
        self._last_rank = 0.0  # of any accepted request that has a bound
        self._tightest_ttft, self._tightest_until = math.inf, 0.0
        self._usual_output = math.inf  # of those that stop before their limit

    def rank(self, request: Request, arrived: float) -> float:
        return arrived + min(request.bounds.ttft, _PATIENCE) * (request.output is None)

    def runs_ahead(self, plan: SchedulerOutput) -> bool:
        return plan.seconds < _LONG_STEP  # running ahead makes a newcomer wait for two steps

    def stopped(self, output_tokens: int) -> None:
        usual = output_tokens if self._usual_output == math.inf else self._usual_output
        self._usual_output = usual + 0.05 * (output_tokens - usual)

    def token_budget(self, streams: StepWork, start: float) -> TokenBudget:
        table = self.state.table
        tpot = float(table.tpot[table.streaming()].min(initial=math.inf))
        return _TimedBudget(self, streams, start, self._step_seconds(streams, tpot, start), tpot)

    def pace(self, tpot: float) -> float:
        """The step time to plan for a TPOT bound.

        It is shorter where steps are less predictable.
        """
        return tpot * min(max(1.15 / self.state.cost.tail, 0.65), 0.9)

    def check(self, sequences: abc.Sequence[Sequence], start: float) -> None:
        first, state = sequences[0], self.state
        if (bounds := first.request.bounds) == UNBOUNDED or first.request.output is not None:
            return
        grace = 1.0 if state.table.sequences or state.waiting else _IDLE_GRACE
        starts = state.starts(sequences)
        self._remember(first, starts[first], start)
        step, tpot = self._all_decoding(sequences)
        if step > grace * self.pace(tpot):
            raise _refusal(f"a token would take {step * 1e3:,.0f} ms", tpot, "TPOT", 1.0)
        if bounds.ttft < math.inf:
            room = self._wait_for_room(sequences, step)
            self._check_ttft(starts, start + room, tpot, grace)
        self._last_rank = max(self._last_rank, first.rank[0])
        for sequence, cached in starts.items():
            sequence.cached_tokens = cached  # for later forecasts, until it is admitted

    def _check_ttft(
        self, new: dict[Sequence, int], start: float, tpot: float, grace: float
    ) -> None:
        """Refuse prompts that would miss their TTFT bound, or make an accepted one miss its own.

        `new` has the position that each of them starts from.
        """
        first, (streams, begun), now = min(new), self._backlog(), min(new).arrived
        horizon = max(self._last_rank, first.deadline)
        after = self._forecast(begun | new, streams, tpot, start, horizon)
        seconds = max(after.get(sequence, max(after.values())) for sequence in new) - now
        if seconds > _MANY_STEPS * self._step_seconds(streams, tpot, start):
            seconds *= _HEADROOM
        if seconds > grace * (bound := first.request.bounds.ttft):
            cause = f"the first token would take {seconds * 1e3:,.0f} ms"
            raise _refusal(cause, bound, "TTFT", seconds - bound)
        for sequence, end in self._forecast(begun, streams, tpot, start, horizon).items():
            if end <= sequence.deadline < after.get(sequence, math.inf):
                raise Unavailable(
                    "The worker is overloaded: this request would make an accepted one miss its "
                    "TTFT bound. Try again later.",
                    "slo",
                    end - now,
                )

    def _remember(self, sequence: Sequence, cached: int, now: float) -> None:
        """Record the tightest recent TTFT bound, which keeps later steps short.

        Only a bound that an idle device could meet has that claim.
        """
        ttft = sequence.request.bounds.ttft
        alone = self.state.cost.predict(StepWork().plus(cached, len(sequence.tokens) - cached))
        if alone <= ttft and (ttft <= 1.25 * self._tightest_ttft or now > self._tightest_until):
            self._tightest_ttft, self._tightest_until = ttft, now + _REMEMBER

    def _step_seconds(self, streams: StepWork, tpot: float, now: float) -> float:
        """The time that a step with these streams may take, prompts included."""
        least = self.state.cost.predict(streams.plus(0, 1))
        ttft = self._tightest_ttft if now <= self._tightest_until else math.inf
        # Much shorter than twice the least, a step would spend its time reading weights.
        for_newcomers = max(ttft / _STEPS_PER_TTFT, 2 * least)
        return max(min(self.pace(tpot), for_newcomers), _LEAST_PREFILL * least)

    def _backlog(self) -> tuple[StepWork, dict[Sequence, int]]:
        """The streams' work in a step; and where each prompt under way will go on from."""
        table = self.state.table
        slots = np.fromiter(table.sequences, np.int64)
        slots = slots[~table.ended[slots]]
        behind = table.behind(slots)
        streams = slots[behind == 1]
        prompts = {table.sequences[s]: int(table.computed[s]) for s in slots[behind > 1].tolist()}
        return StepWork.of(np.ones_like(streams), table.length[streams]), prompts

    def _forecast(
        self,
        known: dict[Sequence, int],
        streams: StepWork,
        tpot: float,
        start: float,
        horizon: float,
    ) -> dict[Sequence, float]:
        """The time at which each known or waiting prompt will be done, up to the horizon."""
        state, ends, clock = self.state, dict[Sequence, float](), start
        for sequence in heapq.merge(sorted(known), state.waiting):
            if ends and max(sequence.rank[0], clock) > horizon:
                break
            begin, end = known.get(sequence, sequence.cached_tokens), len(sequence.tokens)
            seconds = self._step_seconds(streams, tpot, start)
            most, middle = min(state.chunk, state.budget - streams.tokens), (begin + end) // 2
            count = max(state.cost.most_tokens(streams, middle, most, seconds), 1)
            clock += (end - begin) / count * state.cost.predict(streams.plus(middle, count))
            ends[sequence] = clock + state.cost.predict(streams.plus(end, 1)) / 2  # its last step
            streams = streams.plus(end, 1)
        return ends

    def _all_decoding(self, new: abc.Sequence[Sequence]) -> tuple[float, float]:
        """A step's time once every running or promised sequence decodes, and its TPOT bound."""
        table = self.state.table
        slots = np.fromiter(table.sequences, np.int64)
        ends = table.length[slots] + self._growth(table.max_length[slots] - table.length[slots])
        work = StepWork.of(np.ones_like(slots), ends)
        tpot = min(table.tpot[slots].min(initial=math.inf), new[0].request.bounds.tpot)
        for sequence in itertools.islice(itertools.chain(new, self._promised()), len(table.vacant)):
            length = len(sequence.tokens)
            work = work.plus(length + int(self._growth(sequence.max_length - length)), 1)
            tpot = min(tpot, sequence.request.bounds.tpot)
        return self.state.cost.predict(work), float(tpot)

    def _growth(self, room: Indices | int) -> Indices:
        """How much longer a context will be on average, given the room that it has left."""
        return np.asarray(np.minimum(room, int(min(self._usual_output, _USUAL_OUTPUT))) // 2)

    def _promised(self) -> abc.Iterator[Sequence]:
        """The waiting sequences that rank no lower than the last accepted one with a bound."""
        for sequence in self.state.waiting:
            if sequence.rank[0] > self._last_rank:
                return
            yield sequence

    def _wait_for_room(self, new: abc.Sequence[Sequence], step: float) -> float:
        """Seconds until enough sequences have ended, if slots or blocks are short."""
        table, kv_cache = self.state.table, self.state.kv_cache
        ahead = [*(sequence for sequence in self._promised() if sequence < new[0]), *new]
        prompts = {id(sequence.tokens): len(sequence.tokens) for sequence in ahead}.values()
        full = sum(prompts) // kv_cache.block_size * kv_cache.block_size
        needed = kv_cache.kv_blocks_for(full) + len(ahead) * kv_cache.kv_blocks_for(1)
        needed += kv_cache.state_blocks_for(len(ahead)) + kv_cache.cross_blocks_for(ahead)
        slots = np.fromiter(table.sequences, np.int64)
        if not len(slots) or (len(ahead) <= len(table.vacant) and needed <= kv_cache.pool.free):
            return 0.0
        each = (kv_cache.pool.size - kv_cache.pool.free) / len(slots)
        ends = max(len(ahead) - len(table.vacant), math.ceil((needed - kv_cache.pool.free) / each))
        # One that has passed the usual length is taken to be halfway.
        made = table.length[slots] - table.prompt_length[slots]
        left = np.minimum(
            table.max_length[slots] - table.length[slots],
            np.maximum(self._usual_output - made, made),
        )
        rounds, index = divmod(ends - 1, len(slots))
        return step * float(np.sort(left)[index] + rounds * np.mean(made + left))


class _TimedBudget(TokenBudget):
    """A token budget that fills the step only as far as it is predicted to end in time."""

    def __init__(
        self, policy: SloPolicy, streams: StepWork, start: float, seconds: float, tpot: float
    ) -> None:
        super().__init__(policy.state.budget - streams.tokens)
        self._policy = policy
        self._cost = policy.state.cost
        self._work = self._streams = streams
        self._start = start
        self.seconds = seconds
        self._tpot = tpot

    @property
    def spare_seconds(self) -> float:
        return min(self.seconds, self._policy.pace(self._tpot))

    def admits(self, sequence: Sequence) -> bool:
        """Whether one more stream leaves the others their TPOT. Those with bounds were checked."""
        if sequence.request.bounds != UNBOUNDED or sequence.has_output:
            return True
        step = self._cost.predict(self._streams.plus(len(sequence.tokens), 1))
        return step * _LEAST_PREFILL <= self._policy.pace(self._tpot)

    def take(self, sequence: Sequence, start: int, wanted: int) -> int:
        most, scored = min(wanted, self.tokens), sequence.scores_prompt
        count = max(self._cost.most_tokens(self._work, start, most, self.seconds, scored), 1)
        self._work = self._work.plus(start, count, scored)
        self._streams = self._streams.plus(len(sequence.tokens), 1)
        self._tpot = min(self._tpot, sequence.request.bounds.tpot)
        if start + count == len(sequence.tokens) and not sequence.has_output:
            # Its first token comes when the step ends, so those behind it must not draw that out.
            self.seconds = min(self.seconds, (sequence.deadline - self._start) / 2)
        is_full = count < wanted or self._cost.predict(self._work.plus(0, 1)) > self.seconds
        self.tokens = 0 if is_full else self.tokens - count
        return count


def _refusal(cause: str, bound: float, name: str, retry_after: float) -> Unavailable:
    return Unavailable(
        f"The worker cannot keep a {name} bound of {bound * 1e3:,.0f} ms now: {cause}. "
        "Try again later, or with a wider bound.",
        "slo",
        retry_after,
    )
