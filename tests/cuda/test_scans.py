"""The scans with real models' tiles: their values, and the same bits however tokens arrive."""

import mmap

import pytest
import torch

from llm_engine.backends.registry import create_backend
from llm_engine.backends.states import FIRST_CHECKPOINT, GRAIN
from llm_proto.settings import EngineSettings
from tests.cuda.steps import h100
from tests.devices import ON_GPU
from tools.gpu_check.scan_steps import REAL_SCANS, SMALL_SCANS, Run, ScanPool

SCANS = REAL_SCANS if ON_GPU else SMALL_SCANS
PAGE = 3 * GRAIN  # so that tiles and rows of the log straddle pages


class Sequence:
    """Seeded inputs for 70 tokens, and a pool in which what is not yet written is NaN."""

    def __init__(self, backend, model):
        generator = torch.Generator().manual_seed(0)

        def random(*shape):
            return torch.randn(shape, generator=generator).bfloat16().float().to(backend.device)

        op = SCANS[model](backend, random)
        self.x = random(70, sum(op.widths)).to(backend.activation_dtype)
        self.pool = ScanPool(backend, op, 1, most_drafts=3, page=PAGE)
        self.pool.memory.fill_(torch.nan)

    def step(self, run, tokens):
        return self.pool.step([run], self.x[list(tokens)])().cpu()

    def stored(self, lane):
        floats = self.pool.memory[self.pool.pages[lane].long()].flatten()
        return floats[: self.pool.op.state.size].cpu()


def assert_near_the_reference(got, model, tolerance):
    reference = create_backend(EngineSettings(backend="reference", device="cpu"), torch.float32)
    expected = Sequence(reference, model).step(Run(len(got), source=None), range(len(got)))
    assert ((got.float() - expected).norm(dim=1) < tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize("model", SCANS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16][: 1 + ON_GPU])
def test_a_token_has_the_same_bits_prefilled_decoded_drafted_replayed_and_resumed(model, dtype):
    whole, parts = (Sequence(h100(dtype), model) for _ in range(2))
    expected = whole.step(Run(9, source=None, stops=(8, 0, 3, 8)), range(9))
    assert_near_the_reference(expected, model, 1e-5 + torch.finfo(dtype).eps)

    # Token 9 is a wrong draft. The second step replays the log that it then overwrites.
    assert torch.equal(parts.step(Run(1, 3, source=None), [0, 1, 2, 9])[:3], expected[:3])
    assert torch.equal(parts.step(Run(1, 3, 2, stops=(0, 2, 0, 0)), range(3, 7)), expected[3:7])
    assert torch.equal(parts.step(Run(1, replayed=3, stops=(4, 0, 0, 0)), [7]), expected[7:8])
    assert torch.equal(parts.step(Run(1), [8]), expected[8:])
    first = FIRST_CHECKPOINT
    for ours, theirs in [(0, 0), (first, first), (first, first + 3), (first + 1, first + 2)]:
        assert torch.equal(parts.stored(ours), whole.stored(theirs))
    assert whole.stored(first + 1).isnan().all()
    assert torch.equal(whole.step(Run(1, source=first), [8]), expected[8:])


@pytest.mark.parametrize("model", [model for model in SCANS if "conv" in model])
def test_a_convolution_skips_to_each_checkpoint_of_a_long_prompt(model):
    whole, parts = (Sequence(h100(), model) for _ in range(2))
    got = whole.step(Run(68, 2, source=None, stops=(48, 16, 17, 66)), range(70))
    assert_near_the_reference(got, model, 2**-7)
    for lane, stop in enumerate([48, 16, 17, 66], FIRST_CHECKPOINT):
        parts.step(Run(3, source=None), range(stop - 3, stop))
        assert torch.equal(parts.stored(0), whole.stored(lane))
    assert torch.equal(whole.step(Run(1, replayed=1), [69]), got[69:])


def test_a_state_and_its_log_may_lie_at_the_end_of_a_huge_pool():
    """Beyond 2**32 floats. On a GPU, which other tests share, it is beyond 2**31."""
    near, far = (Sequence(h100(), "Nemotron-H") for _ in range(2))
    if ON_GPU:
        memory = far.pool.backend.empty(2**31 + 2**24, dtype=torch.float32)
    else:  # only the pages that are touched take memory
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        memory = torch.frombuffer(mmap.mmap(-1, 70 * 10**9, flags), dtype=torch.float32)
    pool, count = far.pool, len(memory) // PAGE
    pool.pages += count - len(pool.memory)
    pool.memory = memory[: count * PAGE].view(count, PAGE)
    for run, tokens in [(Run(1, 1, source=None), [0, 1]), (Run(1, replayed=1), [2])]:
        assert torch.equal(far.step(run, tokens), near.step(run, tokens))
    assert torch.equal(far.stored(0), near.stored(0))
