"""Frees the blocks that running sequences no longer need, such as those behind a window."""

import itertools
from collections import defaultdict

import numpy as np

from llm_engine.scheduling.cache.group_managers import CacheManager
from llm_engine.scheduling.cache.specs import CacheSpec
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
        # Groups with equal specs are cut off alike, so each step works that out once for them all.
        self._managers: dict[CacheSpec, list[CacheManager]] = defaultdict(list)
        for spec, manager in zip(state.kv_cache.specs, state.kv_cache.managers, strict=True):
            if manager.frees_behind:
                self._managers[spec].append(manager)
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
        for managers, freed in zip(self._managers.values(), self._freed, strict=True):
            ends, begins = managers[0].first_needed(starts), freed[plan.slots]
            if not len(due := (ends > begins).nonzero()[0]):
                continue
            slots = plan.slots[due]
            freed[slots] = ends[due]
            cuts = list(zip(slots.tolist(), begins[due].tolist(), ends[due].tolist(), strict=True))
            for manager, (slot, begin, end) in itertools.product(managers, cuts):
                self._kv_cache.free_behind(self._table.sequences[slot], manager.group, begin, end)
