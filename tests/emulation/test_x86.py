"""AMX, on the model of its instructions."""

import ctypes

import pytest
import torch
from structlog.testing import capture_logs

from llm_engine.backends.cpu import CpuBackend, native
from llm_engine.backends.parameters import Activation
from llm_proto.settings import EngineSettings
from tests.engine.test_kernels import fetch


def of_model(kind, name):
    return kind.in_dll(native._load("amx"), f"model_{name}")


def backend_on(isa, monkeypatch):
    monkeypatch.setenv("THROUGHLINE_CPU_ISA", isa)
    return CpuBackend(EngineSettings(threads=2), torch.bfloat16)


def multiply(backend, weight, x):
    """Returns the product, and whether tiles computed it."""
    products = of_model(ctypes.c_long, "tile_products")
    before = products.value
    (out,) = fetch(backend, backend.linear(x, backend.pack(weight, None, Activation.NONE)))
    return out, products.value > before


@pytest.mark.parametrize("inputs", [20, 64, 96, 256, 600])
def test_amx_gives_the_bits_of_vnni(monkeypatch, inputs):
    amx, vnni = (backend_on(isa, monkeypatch) for isa in ("amx", "avx512_vnni"))
    weight, x = torch.randn(70, inputs), torch.randn(200, inputs)
    weight[-1], weight[-2], weight[-3] = 1, -1, x[-4].sign()  # the largest codes and sums
    x[-1], x[-2], x[-3, 0], x[-5], x[-6, 1] = 1, -1, -1e4, 0, torch.nan
    for rows in (1, 15, 16, 17, 32, 47, 96, 200):
        got, used_tiles = multiply(amx, weight, x[-rows:])
        expected, _ = multiply(vnni, weight, x[-rows:])
        assert torch.equal(got.view(torch.int32), expected.view(torch.int32))
        assert used_tiles == (rows >= 16)


def test_amx_is_used_only_on_request():
    assert "amx" in native.instruction_sets()
    assert native.Kernels().isa == "avx512_vnni"


@pytest.mark.parametrize(
    ("fault", "reason"), [("refuses_tiles", "does not permit"), ("spoils_tiles", "self-test")]
)
def test_amx_that_does_not_work_gives_way_to_vnni(monkeypatch, fault, reason):
    weight, x = torch.randn(40, 64), torch.randn(20, 64)
    expected, _ = multiply(backend_on("avx512_vnni", monkeypatch), weight, x)
    monkeypatch.setattr(of_model(ctypes.c_bool, fault), "value", True)
    with capture_logs() as logs:
        backend = backend_on("amx", monkeypatch)
    (line,) = logs
    assert reason in line["reason"]
    assert "avx512_vnni" in backend.identity
    got, used_tiles = multiply(backend, weight, x)
    assert torch.equal(got, expected)
    assert not used_tiles
