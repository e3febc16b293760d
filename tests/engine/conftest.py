import math

import pytest
import torch

from llm_engine.backends.cpu.native import instruction_sets
from llm_engine.backends.registry import create_backend
from llm_engine.decoding.grammar.compiler import GrammarCompiler
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from llm_text import TextModel
from tests import devices, models
from tests.engine.drafters import config_of, nearly, target, trained, with_head

__all__ = ["config_of", "nearly", "target", "trained", "with_head"]

INSTRUCTION_SETS = instruction_sets() if devices.CPU else []
CUDA_MODES = ["cuda", "cuda-invariant"] if devices.CUDA else []
GUARD = 0 if devices.SANITIZED else 256  # bytes; the sanitizer's own guards also catch reads
POISON = 0x7F  # makes a NaN in fp16, and a huge number in any other type


@pytest.fixture(scope="session")
def compiler(tiny):
    """For the vocabulary of all small checkpoints. Its process takes seconds to start."""
    return GrammarCompiler(TextModel(ModelFiles(str(tiny()))).vocabulary(models.VOCAB))


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Runs the test on each instruction set that this machine has."""
    monkeypatch.setenv("THROUGHLINE_CPU_ISA", request.param)
    return request.param


@pytest.fixture
def put():
    """Copies a tensor to a backend, between poisoned bytes that must stay as they are."""
    guards = []

    def empty(backend, *shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        memory = torch.full((size + 2 * GUARD,), POISON, dtype=torch.uint8, device=backend.device)
        guards.extend([memory[:GUARD], memory[GUARD + size :]])
        return memory[GUARD : GUARD + size].view(dtype).view(shape)

    def copy(backend, tensor, dtype=None):
        if tensor is None:
            return None
        return empty(backend, *tensor.shape, dtype=dtype or tensor.dtype).copy_(tensor)

    copy.empty = empty
    yield copy
    assert all((guard == POISON).all() for guard in guards)


def _backends(kind, monkeypatch, put):
    def make(dtype=torch.float32, **settings):
        """A CPU's products are fp32 unless it is told otherwise, as in test_fixed_point.py."""
        is_cuda, settings = kind in CUDA_MODES, {"fp32_products": True} | settings
        if not is_cuda:
            monkeypatch.setenv("THROUGHLINE_CPU_ISA", kind)
        name, invariant = devices.CUDA if is_cuda else "cpu", kind != "cuda"
        chosen = EngineSettings(backend=name, batch_invariant=invariant, **settings)
        backend = create_backend(chosen, dtype)
        assert kind.partition("-")[0] in backend.identity
        if is_cuda:  # its outputs and workspaces get poison too, inside and around
            backend.empty = lambda *shape, dtype: put.empty(backend, *shape, dtype=dtype)
        backend.invariant, backend.interpreted = invariant, name == "emulated"
        oracle = EngineSettings(backend="reference", kv_cache_dtype=chosen.kv_cache_dtype)
        return backend, create_backend(oracle, dtype)

    torch.manual_seed(0)
    return make


@pytest.fixture(params=INSTRUCTION_SETS + CUDA_MODES[1:])
def backends(request, monkeypatch, put):
    """Makes a backend and its oracle."""
    return _backends(request.param, monkeypatch, put)


@pytest.fixture(params=INSTRUCTION_SETS + CUDA_MODES)
def backends_in_each_mode(request, monkeypatch, put):
    """The same, for the ops that --no-batch-invariant changes."""
    return _backends(request.param, monkeypatch, put)
