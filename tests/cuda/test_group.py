"""The ops among three ranks, which are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from triton.runtime.interpreter import InterpretedFunction

from llm_engine.backends.cuda.driver import Nccl, nccl_interface
from llm_engine.backends.cuda.group import NcclGroup
from llm_engine.backends.groups import Peers, TorchGroup
from llm_engine.backends.registry import create_backend
from llm_proto.settings import EngineSettings
from tests.devices import CUDA, ON_GPU

SIZE, ROWS = 3, 5
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=["gloo"] if ON_GPU else ["gloo", "nccl"])
def on_ranks(request, monkeypatch):
    """Runs a function on each rank, with its group and a way to the device."""
    store, settings = dist.HashStore(), EngineSettings(backend=CUDA, batch_invariant=True)
    backends = [create_backend(settings, torch.float32) for _ in range(SIZE)]
    # Only now: the emulator wraps `run` on import, and undoing an earlier patch would undo that.
    lock, run = threading.Lock(), InterpretedFunction.run

    def run_alone(*args, **options):
        with lock:  # the interpreter has global state
            return run(*args, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_alone)

    def connect(rank):
        peers = Peers(store, rank, SIZE, "127.0.0.1", True, 64, request.param, print)
        return backends[rank].connect(peers)

    def columns(x):
        """`x` as a slice of a wider tensor."""
        whole = torch.nn.functional.pad(x, (3, 2), value=torch.nan).to(backends[0].device)
        return whole[:, 3:-2]

    with ThreadPoolExecutor(SIZE) as pool:
        groups = list(pool.map(connect, range(SIZE)))
        yield lambda work: list(pool.map(lambda group: work(group, columns), groups))


def random(widths, dtype):
    """One row is spare, and holds NaN."""
    generator = torch.Generator().manual_seed(0)
    parts = [torch.randn(ROWS, width, generator=generator).to(dtype) for width in widths]
    parts[1][-2] = torch.nan
    return parts


def assert_equal(got, expected):
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_large", [False, True])
def test_an_invariant_sum_is_in_float32_and_in_rank_order(on_ranks, monkeypatch, dtype, is_large):
    sliced, in_slices = [], NcclGroup._sum_in_slices
    monkeypatch.setattr(NcclGroup, "_sum_in_slices", lambda *a: sliced.append(in_slices(*a)))
    monkeypatch.setattr("llm_engine.backends.cuda.group.SLICED_BYTES", 1 if is_large else 2**20)
    a, b, c = parts = random([37] * SIZE, dtype)
    for got in on_ranks(lambda group, columns: group.sum(columns(parts[group.rank]))):
        assert_equal(got, (a.float() + b.float() + c.float()).to(dtype))
    is_nccl = on_ranks(lambda group, _: isinstance(group, NcclGroup))
    assert len(sliced) == is_large * sum(is_nccl)


@pytest.mark.parametrize("dtype", DTYPES)
def test_uneven_parts_are_gathered_into_aligned_rows(on_ranks, dtype):
    parts = random(widths := [16, 7, 21], dtype)
    for got in on_ranks(lambda group, columns: group.gather(columns(parts[group.rank]), widths)):
        assert_equal(got, torch.cat(parts, 1))
        assert got.stride(0) % 16 == got.data_ptr() % 16 == 0


def test_each_stage_receives_what_the_one_before_has_sent(on_ranks):
    parts = random([37] * SIZE, torch.float32)

    def stage(group, columns):
        into = columns(torch.zeros(ROWS, 37))
        if group.rank > 0:
            group.receive(into)
        if group.rank < SIZE - 1:
            group.send(columns(parts[group.rank]))
        return into

    for got, sent in zip(on_ranks(stage)[1:], parts[:-1], strict=True):
        assert_equal(got, sent)


def test_the_calls_for_nccl_suit_torchs_process_groups():
    """Those of gloo have the same methods and options."""
    store = dist.HashStore()

    def on_rank(rank):
        gloo = TorchGroup(Peers(store, rank, 2, "127.0.0.1", True, 1, "gloo", print))._gloo
        nccl, own, parts = Nccl(gloo, print), torch.tensor([rank + 1.0]), torch.zeros(2)
        nccl.all_gather(parts, own)
        nccl.all_reduce(total := own.clone())
        nccl.all_to_all(swapped := torch.zeros(2), parts + 10 * rank)
        assert swapped.tolist() == [rank + 1, rank + 11]
        (nccl.receive if rank else nccl.send)(own, 1 - rank)
        return parts.tolist(), total.item(), own.item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on_rank, range(2))) == [([1, 2], 3, 1)] * 2


def test_an_abort_frees_the_graphs_that_nccl_waits_for_and_voids_later_ops():
    freed, waits = threading.Event(), []
    group = mock.Mock(abort=lambda: waits.append(freed.wait(10)))
    (nccl := Nccl(group, freed.set)).abort()
    assert waits == [True]
    nccl.all_reduce(torch.zeros(1))
    group.allreduce.assert_not_called()


def test_nccl_is_given_the_interface_that_has_the_address():
    assert nccl_interface("127.0.0.1") == {"NCCL_SOCKET_IFNAME": "=lo"}
    assert nccl_interface("0.0.0.0") == {}
