"""Launches the C++ kernel of norms."""

from torch import Tensor

from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import norm as ops
from llm_engine.backends.parameters import Norm


@ops.norm.register("cpu")
def norm(backend: CpuBackend, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    out = backend.launcher.activations(residual, len(norm.weight))
    backend.launcher.launch(
        "norm", residual, out=out, residual=residual, update=update, **vars(norm)
    )
    return out
