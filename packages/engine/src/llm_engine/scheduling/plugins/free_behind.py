"""Frees the blocks that running sequences no longer need, such as those behind a window."""

import numpy as np

from llm_engine.scheduling.output import ModelRunnerOutput, SchedulerOutput
from llm_engine.scheduling.plugins.base import SchedulerPlugin
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import Indices
from llm_engine.scheduling.state import SchedulerState
from llm_proto.step import Step


class FreeBehind(SchedulerPlugin):
    """Cuts off the start of each block table, as far as its group's manager allows.

    It waits until a step is collected, since a KV store's load may write to a free block.
    """

    def __init__(self, state: SchedulerState) -> None:
        self._table, self._kv_cache = state.table, state.kv_cache
        self._managers = [manager for manager in state.kv_cache.managers if manager.frees_behind]
        self._freed = np.zeros((len(self._managers), len(state.table.known)), np.int64)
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
        for manager, freed in zip(self._managers, self._freed, strict=True):
            ends = manager.first_needed(starts)
            due = ends > freed[plan.slots]
            for slot, end in zip(plan.slots[due].tolist(), ends[due].tolist(), strict=True):
                sequence = self._table.sequences[slot]
                self._kv_cache.free_behind(sequence, manager.group, int(freed[slot]), end)
                freed[slot] = end
