"""The C++ scans at real head sizes: near the reference, and the same bits on any schedule."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from llm_engine.backends.cpu import CpuBackend
from llm_engine.backends.ops import ExampleInputs
from llm_engine.backends.ops.conv import Conv, causal_conv
from llm_engine.backends.ops.delta_rule import DeltaRule, delta_rule
from llm_engine.backends.ops.state_space import SelectiveSsm, Ssd, selective_scan, ssd_scan
from llm_engine.backends.reference import ReferenceBackend
from llm_engine.backends.states import (
    FIRST_CHECKPOINT,
    GRAIN,
    LANES,
    RESUMED,
    SCAN_COLUMNS,
    LayerState,
)
from llm_proto.settings import EngineSettings
from tests.engine.test_kernels import fetch, ints

SEQUENCES, TOKENS, DRAFTS, CHECKPOINT = 2, 20, 3, 9
PAGE = 5 * GRAIN  # so that tiles and rows of the log cross pages


def rates(*shape):
    return -(2 * torch.randn(shape) - 2).exp()


def ssd(heads, head_size, size, groups):
    parameters = Ssd(rates(heads), *torch.randn(2, heads), head_size, size, groups)
    return ssd_scan, parameters, [heads * head_size, heads, groups * size, groups * size]


def delta(heads, key_heads, key_size, value_size, decays):
    rule = DeltaRule(rates(heads), torch.randn(decays), key_heads, key_size, value_size)
    return delta_rule, rule, [key_heads * key_size] * 2 + [heads * value_size, decays, heads]


def mamba(size, channels):
    ssm = SelectiveSsm(rates(size, channels), *torch.randn(2, channels))
    return selective_scan, ssm, [channels, channels, size, size, channels]


def conv(kernel, channels):
    return causal_conv, Conv(torch.randn(kernel, channels), torch.randn(channels), True), [channels]


# Each gives an op, its parameters and the widths of its inputs.
CASES = {
    "conv": lambda: conv(4, 384),
    "conv of two": lambda: conv(2, 130),
    "mamba": lambda: mamba(16, 96),
    "mamba2": lambda: ssd(2, 64, 128, 1),
    "mamba2 of 80": lambda: ssd(4, 80, 16, 2),
    "mamba2 of many heads": lambda: ssd(19, 32, 5, 1),
    "gdn": lambda: delta(2, 1, 128, 128, 2),
    "kda": lambda: delta(1, 1, 128, 128, 128),
    "kda with odd sizes": lambda: delta(4, 2, 13, 37, 4 * 13),
}


class Scanner:
    """Runs one op's steps over some sequences, in a pool that begins as NaN."""

    def __init__(self, backend, put, declared, parameters, widths):
        self.backend, self.put, self.widths = backend, put, widths
        self.op, self.parameters = declared.bind(backend), parameters
        size, stride = (-(-floats // GRAIN) * GRAIN for floats in parameters.state)
        count = SEQUENCES * LANES * -(-(GRAIN + size + DRAFTS * stride) // PAGE)
        memory = put(backend, torch.full((count, PAGE), torch.nan))
        pages = torch.randperm(count).int().view(SEQUENCES * LANES, -1)
        self.state = LayerState(memory, pages, None, GRAIN, GRAIN + size, stride)
        self.scanned = [0] * SEQUENCES

    def step(self, runs):
        """Takes each slot's first position, own rows and drafts. Returns both kinds' outputs."""
        scans, row = torch.zeros(2 * SEQUENCES, SCAN_COLUMNS, dtype=torch.int32), 0
        for entry, (slot, (begin, own, drafts)) in enumerate(runs.items()):
            live, before, self.scanned[slot] = slot * LANES, self.scanned[slot], begin + len(own)
            source = -1 if not begin else live + RESUMED if begin < before else live
            before = min(before, begin)
            turn = CHECKPOINT - before if before < CHECKPOINT <= begin + len(own) else 0
            columns = [live, source, begin - before, row, len(own), row + len(own), len(drafts)]
            scans[entry, : len(columns) + 1] = ints([*columns, turn])
            row += len(own) + len(drafts)
        rows = [torch.cat(run[1:]) for run in runs.values()]
        inputs = self.put(self.backend, torch.cat(rows)).split(self.widths, dim=1)
        batch = replace(ExampleInputs(self.backend, [0]).batch(), slots=ints([0] * len(scans)))
        out = self.op(*inputs, batch, replace(self.state, scans=scans), self.parameters)
        return fetch(self.backend, out)[0].split([len(each) for each in rows])

    def prefill(self, x, begin=0):
        return torch.stack(self.step({s: (begin, x[s, begin:], x[s, :0]) for s in range(len(x))}))


@pytest.mark.parametrize("case", CASES)
def test_a_scan_gives_the_same_bits_in_any_chunks_and_after_rejected_drafts(isa, put, case):
    torch.manual_seed(0)
    given, choose = CASES[case](), random.Random(0)
    x = torch.randn(SEQUENCES, TOKENS, sum(given[2]))

    def scanner(kind, threads):
        return Scanner(kind(EngineSettings(threads=threads), torch.float32), put, *given)

    whole = scanner(CpuBackend, 1).prefill(x)
    assert_close(whole, scanner(ReferenceBackend, 1).prefill(x), atol=1e-4, rtol=1e-4)

    ours, done = scanner(CpuBackend, 3), [0] * SEQUENCES
    outcomes = itertools.cycle([(3, 2), (2, 0), (0, 0), (3, 3), (1, 1)])  # drafted, and accepted
    while slots := [slot for slot in range(SEQUENCES) if done[slot] < TOKENS]:
        runs = {}
        for slot in choose.sample(slots, len(slots)):
            begin, (drafted, accepted) = done[slot], next(outcomes)
            end = min(begin + choose.choice([1, 1, 2, 6]), TOKENS)
            drafts = x[slot, end : min(end + drafted, TOKENS - 1)].clone()
            drafts[accepted:] = torch.nan  # which nothing after them could hide
            runs[slot], done[slot] = (
                (begin, x[slot, begin:end], drafts),
                end + len(drafts[:accepted]),
            )
        for (slot, (begin, *_)), out in zip(runs.items(), ours.step(runs), strict=True):
            assert torch.equal(out[: done[slot] - begin], whole[slot, begin : done[slot]])

    ours.state.pages[RESUMED::LANES] = ours.state.pages[FIRST_CHECKPOINT::LANES]
    assert torch.equal(ours.prefill(x, CHECKPOINT), whole[:, CHECKPOINT:])


def test_time_steps_keep_their_relative_precision(isa, put):
    """With an empty state and inputs of 1, Mamba-2's output is softplus(dt)."""
    dt = torch.linspace(-80, 100, 721)
    parameters = Ssd(-torch.ones(len(dt)), *torch.zeros(2, len(dt)), 1, 1, 1)
    backend = CpuBackend(EngineSettings(threads=1), torch.float32)
    scanner = Scanner(backend, put, ssd_scan, parameters, [len(dt), len(dt), 1, 1])
    out = scanner.prefill(torch.cat([torch.ones(len(dt)), dt, torch.ones(2)]).view(1, 1, -1))
    assert_close(out.flatten(), dt.double().exp().log1p().float(), atol=0, rtol=1e-6)
