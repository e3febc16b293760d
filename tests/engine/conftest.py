import pytest
import torch

from llm_engine.backends.cpu.native import instruction_sets
from llm_engine.backends.registry import create_backend
from llm_proto.settings import EngineSettings


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    """Runs the test on each instruction set that this machine has."""
    monkeypatch.setenv("THROUGHLINE_CPU_ISA", request.param)
    return request.param


@pytest.fixture
def backends(isa):
    """Makes the cpu backend and its oracle."""

    def make(dtype=torch.float32):
        cpu, reference = (
            create_backend(EngineSettings(backend=name), dtype) for name in ("cpu", "reference")
        )
        assert isa in cpu.identity
        return cpu, reference

    torch.manual_seed(0)
    return make
