"""Which kernels an Arm CPU gets, and that they use its instructions."""

import signal

import pytest
import torch

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.cpu import CpuBackend, native
from llm_engine.backends.parameters import Activation
from llm_proto.settings import EngineSettings
from tests.emulation.arm import EVERY_FEATURE, ArmLibrary
from tests.quantization.test_kernels import INPUTS, weight_in


@pytest.mark.parametrize(
    ("cpu", "sets"),
    [
        ("cortex-a53", b"portable"),
        ("neoverse-n1", b"neon_dotprod portable"),
        (EVERY_FEATURE, b"neon_bf16 neon_dotprod portable"),
    ],
)
def test_a_cpu_is_offered_the_sets_that_it_runs(cpu, sets):
    assert ArmLibrary(native._path("portable"), cpu).instruction_sets() == sets


@pytest.mark.parametrize(
    ("chosen", "dtype", "weights"),
    [
        ("neon_bf16", torch.bfloat16, "bfloat16 pairs"),
        ("neon_bf16", torch.float16, "float16"),
        ("neon_dotprod", torch.bfloat16, "bfloat16"),
        ("portable", torch.bfloat16, "bfloat16"),
    ],
)
def test_the_default_products(monkeypatch, chosen, dtype, weights):
    monkeypatch.setenv("THROUGHLINE_CPU_ISA", chosen)
    backend = CpuBackend(EngineSettings(), dtype)
    assert backend.pack(torch.ones(8, 8), None, Activation.NONE).format == weights
    assert backend.cache_dtype(AttentionShape(1, 1, 16, 1.0)) == torch.float16


@pytest.mark.parametrize(
    ("chosen", "older_cpu", "form"),
    [
        ("neon_dotprod", "a64fx", "int8"),  # Armv8.2 with no sdot
        ("neon_dotprod", "a64fx", "int4"),
        ("neon_bf16", "neoverse-n1", None),
    ],
)
def test_a_product_needs_the_instruction_of_its_set(monkeypatch, chosen, older_cpu, form):
    library, load = ArmLibrary(native._path(chosen), older_cpu), native._load
    monkeypatch.setattr(native, "_load", lambda isa: library if isa == chosen else load(isa))
    monkeypatch.setenv("THROUGHLINE_CPU_ISA", chosen)
    backend, x = CpuBackend(EngineSettings(), torch.bfloat16), torch.ones(1, INPUTS)
    backend.linear(x, backend.pack_router(x))  # fp32 products do run there
    if form:
        matrix = backend.pack_quantized(weight_in(form, 8)[0], None, Activation.NONE)
    else:
        matrix = backend.pack(x, None, Activation.NONE)
    with pytest.raises(ChildProcessError, match=f"status -{signal.SIGILL:d}"):
        backend.linear(x, matrix)
