"""Launches the Triton kernels of a mixture of experts."""

from torch import Tensor

from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import experts as kernels
from llm_engine.backends.cuda.packed import Packed
from llm_engine.backends.ops import experts as ops
from llm_engine.backends.parameters import Matrix, Routing


@ops.experts.register("cuda")
def experts(
    backend: CudaBackend, x: Tensor, logits: Tensor, routing: Routing, up: Matrix, down: Matrix
) -> Tensor:
    assert isinstance(up, Packed)
    assert isinstance(down, Packed)
    return kernels.experts(backend.empty, x, logits, routing, up, down, backend.tiles)
