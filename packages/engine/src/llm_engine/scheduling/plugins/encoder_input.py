"""Decides when an encoder-decoder model's inputs are encoded, and holds their blocks."""

from llm_engine.scheduling.cache.cross_attention import CrossAttentionRuns
from llm_engine.scheduling.cost import StepWork
from llm_engine.scheduling.output import NewBlock, SchedulerOutput
from llm_engine.scheduling.plugins.base import AdmissionPlugin
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.state import SchedulerState


class EncoderInputManager(AdmissionPlugin):
    """Has an input encoded in the step that admits its sequence, unless the pool has it.

    A step encodes before it runs the decoder, so others of the same step can share the result.
    """

    def __init__(self, state: SchedulerState, runs: CrossAttentionRuns, budget: int) -> None:
        """A step may encode `budget` tokens, or one input of any length."""
        self.encoded = 0  # inputs
        self._table, self._cost, self._runs, self._budget = state.table, state.cost, runs, budget
        # Of the step that is being planned.
        self._granted: dict[int, int] = {}  # tokens, by slot
        self._new_blocks: list[NewBlock] = []

    def extra_tokens(self, sequence: Sequence) -> int:
        item = sequence.request.encoder_input
        return item.tokens if item and self._runs.find(sequence) is None else 0

    def admits(self, sequence: Sequence) -> bool:
        spent, tokens = sum(self._granted.values()), self.extra_tokens(sequence)
        return not (spent and tokens) or spent + tokens <= self._budget

    def reserve(self, sequence: Sequence, slot: int) -> None:
        assert sequence.request.encoder_input is not None
        tokens = sequence.request.encoder_input.tokens
        if self._runs.hold(sequence):
            self._granted[slot] = tokens
        elif not sequence.preemptions:
            self._table.cached_tokens[slot] += tokens
        assert sequence.encoded is not None
        self._new_blocks += self._runs.tables(sequence.encoded, slot)

    def release(self, sequence: Sequence) -> None:
        self._runs.release(sequence)

    def planned(self, plan: SchedulerOutput) -> None:
        if not self._new_blocks:
            return
        plan.new_blocks += self._new_blocks
        for slot, tokens in self._granted.items():
            plan.to_encode.append(slot)
            plan.encoder_seconds += self._cost.predict(StepWork().plus(0, tokens))
            self.encoded, plan.is_typical = self.encoded + 1, False
        self._granted, self._new_blocks = {}, []
