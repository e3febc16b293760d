"""Frees the blocks that have fallen behind a sliding window."""

import numpy as np

from llm_engine.scheduling.output import ModelRunnerOutput, SchedulerOutput
from llm_engine.scheduling.plugins.base import SchedulerPlugin
from llm_engine.scheduling.policy import SchedulerState
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import Indices
from llm_proto.step import Step


class Windows(SchedulerPlugin):
    """It waits until a step is collected, since a KV store's load may write to a free block."""

    def __init__(self, view: SchedulerState) -> None:
        self._table, self._blocks = view.table, view.blocks
        self._freed = np.zeros((view.blocks.groups, len(view.table.known)), np.int64)
        self._starts: dict[int, Indices] = {}  # of the steps in flight; no later one starts earlier

    def reserve(self, sequence: Sequence, slot: int) -> None:
        self._freed[:, slot] = 0

    def planned(self, plan: SchedulerOutput) -> None:
        table, slots = self._table, plan.slots  # `computed` may count drafts that will be rejected
        self._starts[plan.number] = np.minimum(
            table.computed[slots] - plan.counts, table.known[slots] - 1
        )

    def collected(self, plan: SchedulerOutput, result: ModelRunnerOutput, step: Step) -> None:
        starts = self._starts.pop(plan.number)
        for group, window in enumerate(self._blocks.windows):
            if window is None:
                continue
            ends, freed = (starts - window + 1) // self._blocks.block_size, self._freed[group]
            due = ends > freed[plan.slots]
            for slot, end in zip(plan.slots[due].tolist(), ends[due].tolist(), strict=True):
                self._blocks.let_go(self._table.sequences[slot], group, int(freed[slot]), end)
                freed[slot] = end
