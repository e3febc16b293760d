"""A model's recurrent states on the device: where each lies, and the tables that scans read."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.contract import Backend
from llm_engine.backends.ops.scans import plan_scans
from llm_engine.backends.states import (
    FIRST_CHECKPOINT,
    GRAIN,
    LANES,
    LIVE,
    RESUMED,
    SCAN_COLUMNS,
    LayerState,
    StateShape,
)
from llm_engine.execution.inputs import StepInput
from llm_engine.scheduling.cache.recurrent import StateSpec
from llm_engine.scheduling.output import SchedulerOutput

STATE_ALIGNMENT = GRAIN * torch.float32.itemsize  # bytes


class StateLayout:
    """Lays one sequence's states end to end, and then their logs. A checkpoint has no logs."""

    def __init__(self, shapes: Sequence[StateShape], longest_draft: int) -> None:
        sizes = [_whole_grains(shape.size) for shape in shapes]
        strides = [_whole_grains(shape.logged) * bool(longest_draft) for shape in shapes]
        logs = [stride * longest_draft for stride in strides]
        starts = list(itertools.accumulate(sizes + logs, initial=0))
        # Of each: `LayerState.offset`, `.log_offset` and `.log_stride`.
        self.places = list(zip(starts, starts[len(shapes) :], strides, strict=False))
        self.checkpoint_bytes = sum(sizes) * torch.float32.itemsize
        self.live_bytes = starts[-1] * torch.float32.itemsize


class StateInput(StepInput):
    """Tells the scans where each sequence's states are, and what the step does to them."""

    def __init__(
        self, backend: Backend, layout: StateLayout, spec: StateSpec, memory: Tensor
    ) -> None:
        """`memory` is the pages of the pool that states use: uint8 [depth, blocks, page]."""
        (depth, blocks, page), slots = memory.shape, backend.capacity.sequences
        self._backend, self._plan_scans = backend, plan_scans.bind(backend)
        self._first_pages = np.arange(depth, dtype=np.int32)[:, None] * blocks
        self._pages = backend.zeros(slots * LANES, depth * spec.live, dtype=torch.int32)
        self._scanned = backend.zeros(slots, dtype=torch.int32)
        self._stops = backend.zeros(slots, LANES, dtype=torch.int32)
        self._host_stops = np.zeros((slots, LANES), np.int32)
        self._scans = backend.zeros(backend.most_entries, SCAN_COLUMNS, dtype=torch.int32)
        floats = memory.view(-1, page).view(torch.float32)
        states = (LayerState(floats, self._pages, self._scans, *place) for place in layout.places)
        self.fields = {"states": tuple(states)}

    def fill(self, plan: SchedulerOutput) -> None:
        if not plan.new_states and not plan.new_checkpoints:
            return
        write, stops, rows = self._backend.write, self._host_stops, dict[int, list[int]]()
        for slot, position, live, resumed in plan.new_states:
            rows[slot * LANES + LIVE], rows[slot * LANES + RESUMED] = live, resumed
            stops[slot], stops[slot, RESUMED] = 0, position
        for slot, lane, position, blocks in plan.new_checkpoints:
            rows[slot * LANES + FIRST_CHECKPOINT + lane] = blocks
            stops[slot, FIRST_CHECKPOINT + lane] = position
        pages = np.zeros((len(rows), self._pages.shape[1]), np.int32)
        for row, blocks in zip(pages, rows.values(), strict=True):
            # Tensor by tensor, so that adjacent blocks give adjacent pages.
            own = (self._first_pages + np.array(blocks, np.int32)).ravel()
            row[: len(own)] = own
        write(self._pages, pages, places := np.array(list(rows)))
        write(self._stops, stops[changed := np.unique(places // LANES)], changed)
        if slots := [new.slot for new in plan.new_states]:
            write(self._scanned, stops[slots, RESUMED], np.array(slots))

    def prepare(self, batch: Batch, state: SlotState) -> None:
        self._plan_scans(batch, state, self._scanned, self._stops, self._scans)


def _whole_grains(floats: int) -> int:
    return -(-floats // GRAIN) * GRAIN
