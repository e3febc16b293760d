"""Values at the shapes of Llama-3.1-8B and DeepSeek-V2-Lite, with the tiles that an H100 takes.

The interpreter runs only some programs of a product, and the outputs that those write are compared.
"""

import pytest
import torch

from llm_engine.backends.parameters import Activation
from llm_engine.backends.registry import create_backend
from llm_engine.models.quantization.rounding import ONLINE_QUANTIZERS
from llm_proto.settings import EngineSettings
from tests.cuda.steps import Sequence, Step, h100
from tests.cuda.test_work_list import LLAMA_8B, V2_LITE
from tests.devices import ON_GPU
from tests.quantization.test_kernels import as_multiplied

MATRICES = {
    "qkv": (6144, 4096, Activation.NONE),
    "output": (4096, 4096, Activation.NONE),
    "gate and up": (28672, 4096, Activation.GATED_SILU),
    "down": (4096, 14336, Activation.NONE),
}


@pytest.fixture
def some_programs(monkeypatch):
    """Of each product's first axis, runs the first program and the last."""
    if ON_GPU:
        return
    from tests.cuda.interpreter import InterpreterBuilder, interpreter

    launch, set_dim = interpreter.GridExecutor.__call__, InterpreterBuilder.set_grid_dim
    set_index = InterpreterBuilder.set_grid_idx

    def launch_some(executor, *args, **options):
        if executor.fn.__name__ != "_matmul":
            return launch(executor, *args, **options)
        whole, executor.grid = executor.grid, (2, *executor.grid[1:])
        with monkeypatch.context() as patch:
            patch.setattr(InterpreterBuilder, "set_grid_dim", lambda b, *_: set_dim(b, *whole))
            patch.setattr(
                InterpreterBuilder,
                "set_grid_idx",
                lambda b, x, *r: set_index(b, x * (whole[0] - 1), *r),
            )
            return launch(executor, *args, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_some)


@pytest.mark.parametrize(
    ("kind", "name"),
    [*((kind, name) for kind in ("bf16", "fp8") for name in MATRICES), ("int4", "output")],
)
def test_products(some_programs, kind, name):
    rows, inputs, activation = MATRICES[name]
    ours = h100(batch_invariant=True)
    reference = create_backend(EngineSettings(backend="reference", device="cpu"), torch.float32)
    weight = (torch.randn(rows, inputs) / inputs**0.5).bfloat16()
    if kind == "bf16":
        matrix, truth = (b.pack(weight, None, activation) for b in (ours, reference))
    else:
        codes = ONLINE_QUANTIZERS[kind](weight, weight.device)
        matrix, truth = (b.pack_quantized(codes, None, activation) for b in (ours, reference))
    x = torch.randn(4096 if ON_GPU else 130, inputs).bfloat16()
    expected = reference.linear(as_multiplied(matrix, x.float()), truth)
    results = []
    for tokens in (4096, 1024, 512, 256, 128, 64, 1) if ON_GPU else (130, 1):
        results.append(got := ours.linear(x[:tokens].to(ours.device), matrix).float().cpu())
        written = got.isfinite()
        assert written.all() if ON_GPU else written[0, 0] and written[-1].any()
        wanted = expected[:tokens][written]
        assert (got[written] - wanted).norm() < 2**-8 * wanted.norm()
        both = written & results[0][:tokens].isfinite()
        assert torch.equal(got[both], results[0][:tokens][both])


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        (LLAMA_8B, {}),
        (LLAMA_8B, {"batch_invariant": True, "kv_cache_dtype": "fp8"}),
        (V2_LITE, {}),
    ],
)
def test_attention(shape, settings):
    scale = 16 if ON_GPU else 1
    sequences = [Sequence(1, 4700 * scale), Sequence(1, 255, drafts=2), Sequence(20, 1100 * scale)]
    step = Step(h100(**settings), shape, sequences)
    if not ON_GPU:  # the interpreter goes through all the room for parts in each launch
        step.backend.device_memory = 2**33
    assert step.error(step.run()) < 2**-8
