"""Keeps one large submission from holding up the small ones that come after it."""

from collections import abc

from llm_engine.scheduling.budget import TokenBudget
from llm_engine.scheduling.cost import StepWork
from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.plugins.base import Plugins
from llm_engine.scheduling.policies.base import FcfsPolicy
from llm_engine.scheduling.policies.pacing import PacedBudget, is_long
from llm_engine.scheduling.running import RunningQueue
from llm_engine.scheduling.sequence import Sequence, smallest_first
from llm_proto.request import Request

_USUAL_OUTPUT = 64  # tokens of each sequence's output that count towards its submission's size


class FairPolicy(FcfsPolicy):
    """Wraps another policy, and lets much smaller submissions overtake in every second step.

    A submission is the sequences of one API call. Those of a like size finish in order, and a large
    one keeps half of the steps, half of the slots and half of the blocks however many small ones
    come.
    """

    def __init__(self, order: FcfsPolicy, running_queue: RunningQueue, plugins: Plugins) -> None:
        super().__init__(order.state)
        self.whole_prompts = order.whole_prompts
        self._order, self._running_queue, self._plugins = order, running_queue, plugins
        self._overtaker: Sequence | None = None  # the latest choice, if it was out of order
        self._overtaken_in = -1  # the last step that gave tokens to one

    def rank(self, request: Request, arrived: float) -> float:
        return self._order.rank(request, arrived)

    def check(self, sequences: abc.Sequence[Sequence], start: float) -> None:
        """Note the submission's size, which is the tokens that it will compute. Refuses nothing."""
        size = sum(min(s.max_length - len(s.tokens), _USUAL_OUTPUT) for s in sequences)
        for sequence, cached in self.state.starts(sequences).items():
            size += len(sequence.tokens) - cached
            size += sum(plugin.extra_tokens(sequence) for plugin in self._plugins.admission)
        for sequence in sequences:
            sequence.submission_size = size

    def token_budget(self, streams: StepWork, start: float) -> TokenBudget:
        if self.state.is_paced:
            return PacedBudget(self.state, streams, self.whole_prompts)
        return super().token_budget(streams, start)

    def runs_ahead(self, plan: SchedulerOutput) -> bool:
        return not (self.state.is_paced and self.state.stages == 1 and is_long(plan))

    def choose(
        self,
        ranked: list[Sequence],
        admitting: bool,
        plan: SchedulerOutput,
        token_budget: TokenBudget,
    ) -> Sequence:
        first, self._overtaker = ranked[0], None
        if self._overtaken_in == plan.number - 1:
            return first
        begun = [sequence for sequence in ranked if sequence.slot is not None]
        candidates = [*begun, self.state.waiting.smallest] if admitting else begun
        left = self._left(first)
        for sequence in sorted(candidates, key=smallest_first):
            if not sequence.is_much_smaller(first, left):
                break
            if sequence.slot is not None or self._may_start(sequence):
                self._overtaker = sequence
                return sequence
        if self._overtaken_in == plan.number:
            token_budget.hurry()  # their first tokens come when the step ends
        return first

    def served(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        if sequence is self._overtaker:
            self._overtaken_in = plan.number

    def make_room(self, sequence: Sequence, plan: SchedulerOutput) -> None:
        """Preempt a sequence of a much larger submission, to admit this one.

        That happens only in a step after which the room will be its own, and not the preempted
        one's.
        """
        if not sequence.may_preempt or self._running_queue.leaving:
            return
        if self._overtaken_in >= plan.number - 1:
            return
        victim = self._running_queue.newest_of_larger(sequence)
        if victim is None:
            sequence.may_preempt = False  # or it would begin again when the preempted come back
        elif self._may_pass(sequence, min(victim, self.state.waiting.first)):
            self._running_queue.preempt(victim)

    def _left(self, sequence: Sequence) -> int:
        """The size of the sequence's submission, less what the sequence has computed itself.

        A copy of a prompt that is under way is thus never much smaller, and waits for its blocks.
        """
        if sequence.slot is None:
            return sequence.submission_size
        done = int(self.state.table.computed[sequence.slot]) - sequence.cached_tokens
        return sequence.submission_size - done

    def _may_start(self, sequence: Sequence) -> bool:
        first = self.state.waiting.first
        can_get_slot = sequence.may_preempt or self._running_queue.has_vacancy
        return can_get_slot and (sequence is first or self._may_pass(sequence, first))

    def _may_pass(self, sequence: Sequence, older: Sequence) -> bool:
        """Whether `sequence` may be admitted ahead of `older`, which waits.

        All that pass it hold at most half of the slots, and half of the blocks that it does not
        need. So it gets in once those before it have ended.
        """
        table, kv_cache = self.state.table, self.state.kv_cache
        running = [other for other in table.sequences.values() if older < other]
        passed = [sum(map(len, other.blocks)) for other in running]
        passed.append(kv_cache.kv_blocks_for(len(sequence.tokens)))
        held = sum(passed) + kv_cache.state_blocks_for(len(passed))
        held += kv_cache.cross_blocks_for([sequence, *running])
        spare = kv_cache.pool.size - kv_cache.blocks_for(len(older.tokens))
        spare -= kv_cache.cross_blocks_for([older])
        return 2 * len(passed) <= len(table.known) and 2 * held <= spare
