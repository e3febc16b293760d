"""Launches the Triton kernel of norms."""

from torch import Tensor

from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels.norm import add_norm
from llm_engine.backends.ops import norm as ops
from llm_engine.backends.parameters import Norm


@ops.norm.register("cuda")
def norm(backend: CudaBackend, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    out = backend.empty(*residual.shape, dtype=backend.dtype)
    add_norm(out, residual, update, norm)
    return out
