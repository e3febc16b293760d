"""The scan ops at real models' shapes, and steps of them over a pool. Tests use these too."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.backends.ops.conv import Conv, causal_conv
from llm_engine.backends.ops.delta_rule import DeltaRule, delta_rule
from llm_engine.backends.ops.state_space import SelectiveSsm, Ssd, selective_scan, ssd_scan
from llm_engine.backends.states import FIRST_CHECKPOINT, GRAIN, LANES, LayerState, StateShape

Random = Callable[..., Tensor]  # makes float32 values of a shape, on the backend's device


class ScanOp(NamedTuple):
    """A scan op with its parameters."""

    state: StateShape
    widths: Sequence[int]  # of its inputs
    call: Callable[[Sequence[Tensor], Batch, LayerState], Tensor]

    @classmethod
    def of(
        cls, bound: Callable[..., Tensor], own: Conv | DeltaRule | SelectiveSsm | Ssd, *widths: int
    ) -> "ScanOp":
        return cls(own.state, widths, lambda inputs, *step: bound(*inputs, *step, own))


def conv(channels: int, kernel: int, backend: Backend, random: Random) -> ScanOp:
    own = Conv(random(kernel, channels), random(channels), has_silu=True)
    return ScanOp.of(causal_conv.bind(backend), own, channels)


def gated_conv(channels: int, kernel: int, backend: Backend, random: Random) -> ScanOp:
    own, bound = Conv(random(kernel, channels), None, has_silu=False), causal_conv.bind(backend)

    def call(x: Sequence[Tensor], batch: Batch, state: LayerState) -> Tensor:
        return bound(x[0], batch, state, own, (x[1], x[2]))

    return ScanOp(own.state, [channels] * 3, call)


def mamba(channels: int, size: int, backend: Backend, random: Random) -> ScanOp:
    own = SelectiveSsm(-random(size, channels).exp(), random(channels) - 4, random(channels))
    return ScanOp.of(selective_scan.bind(backend), own, channels, channels, size, size, channels)


def mamba2(
    heads: int, width: int, size: int, groups: int, backend: Backend, random: Random
) -> ScanOp:
    own = Ssd(-random(heads).exp(), random(heads) - 4, random(heads), width, size, groups)
    return ScanOp.of(ssd_scan.bind(backend), own, heads * width, heads, *[groups * size] * 2)


def delta(
    heads: int, width: int, size: int, key_heads: int, decays: int, backend: Backend, random: Random
) -> ScanOp:
    own = DeltaRule(-random(heads).exp(), random(decays) - 4, key_heads, size, width)
    keys = key_heads * size
    return ScanOp.of(delta_rule.bind(backend), own, keys, keys, heads * width, decays, heads)


REAL_SCANS = {
    "Qwen3-Next, conv": partial(conv, 8192, 4),
    "LFM2, conv": partial(gated_conv, 2048, 3),
    "Jamba": partial(mamba, 8192, 16),
    "Granite-4-H": partial(mamba2, 128, 64, 128, 1),
    "Nemotron-H": partial(mamba2, 128, 80, 128, 8),
    "Qwen3-Next": partial(delta, 32, 128, 128, 16, 32),
    "Kimi Linear": partial(delta, 32, 128, 128, 32, 4096),
}
# For the interpreter: the same tiles, but only two, of which one is not full.
SMALL_SCANS = {
    "Qwen3-Next, conv": partial(conv, 200, 4),
    "LFM2, conv": partial(gated_conv, 130, 3),
    "Jamba": partial(mamba, 50, 16),
    "Nemotron-H": partial(mamba2, 1, 12, 128, 1),
    "Kimi Linear": partial(delta, 1, 12, 128, 1, 128),
}


class Run(NamedTuple):
    """What a step does with one sequence, as in `states.Scan`."""

    tokens: int
    drafts: int = 0
    replayed: int = 0
    source: int | None = 0  # a lane, or None for a state of zeros
    stops: tuple[int, ...] = (0,) * (LANES - FIRST_CHECKPOINT)


class ScanPool:
    """The states of some sequences for one op, in scattered pages."""

    def __init__(
        self,
        backend: Backend,
        op: ScanOp,
        sequences: int,
        most_drafts: int = 0,
        page: int = 768 * GRAIN,
        lanes: int = LANES,
    ) -> None:
        """Only a sequence's first `lanes` have pages."""
        size, logged = (-(-floats // GRAIN) * GRAIN for floats in op.state)
        self.backend, self.op, self._places = backend, op, (0, size, logged if most_drafts else 0)
        each = -(-(size + most_drafts * logged) // page)
        order = np.random.default_rng(0).permutation(count := sequences * lanes * each)
        table = np.zeros((sequences, LANES, each), np.int32)
        table[:, :lanes] = order.reshape(sequences, lanes, each)
        self.pages = backend.upload(table.reshape(-1, each))
        self.memory = backend.zeros(count, page, dtype=torch.float32)

    def step(self, runs: Sequence[Run], x: Tensor) -> Callable[[], Tensor]:
        """Returns a launch. `x` has all inputs side by side: own rows first, and then drafts."""
        counts = [run.tokens for run in runs] + [run.drafts for run in runs]
        starts, rows = [0, *itertools.accumulate(counts)], []
        for slot, run in enumerate(runs):
            source = -1 if run.source is None else slot * LANES + run.source
            own, drafted = (starts[slot], run.tokens), (starts[len(runs) + slot], run.drafts)
            rows.append([slot * LANES, source, run.replayed, *own, *drafted, *run.stops])
        # Each draft has an entry, in which a scan does nothing.
        plan = np.pad(np.array(rows, np.int32), [(0, sum(counts[len(runs) :])), (0, 0)])
        state = LayerState(self.memory, self.pages, self.backend.upload(plan), *self._places)
        unused = self.backend.zeros(len(plan), dtype=torch.int32)  # a scan only counts the entries
        batch = Batch(unused, unused, unused, unused, unused, unused, unused, unused)
        return partial(self.op.call, x.split(list(self.op.widths), dim=1), batch, state)
