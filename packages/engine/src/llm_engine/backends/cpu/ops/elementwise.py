"""Launches the C++ kernels of products and bounds, element by element."""

from torch import Tensor

from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import elementwise as ops


@ops.multiply.register("cpu")
def multiply(backend: CpuBackend, x: Tensor, by: Tensor, has_gelu: bool = False) -> None:
    backend.launcher.launch("multiply", x, x=x, by=by, has_gelu=has_gelu)


@ops.clamp.register("cpu")
def clamp(backend: CpuBackend, x: Tensor, low: float, high: float) -> Tensor:
    out = backend.launcher.activations(x, x.shape[1])
    backend.launcher.launch("clamp", x, out=out, x=x, low=low, high=high)
    return out
