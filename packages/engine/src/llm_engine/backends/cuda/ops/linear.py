"""Chooses the kernel of a product: cuBLAS, or Triton for invariant or quantized ones."""

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import aligned, packed_linear, packed_lookup
from llm_engine.backends.cuda.kernels.adapters import addend
from llm_engine.backends.cuda.kernels.linear import activate, matmul
from llm_engine.backends.cuda.packed import Packed, RouterMatrix
from llm_engine.backends.ops import linear as ops
from llm_engine.backends.parameters import Activation, Adapters, Matrix


@ops.linear.register("cuda")
def linear(backend: CudaBackend, x: Tensor, matrix: Matrix) -> Tensor:
    return _linear(backend, x[:, : matrix.inputs] if matrix.count == 1 else x, matrix, None)


@ops.adapted_linear.register("cuda")
def adapted_linear(
    backend: CudaBackend, x: Tensor, matrix: Matrix, adapters: Adapters, batch: Batch
) -> Tensor:
    return _linear(backend, x, matrix, addend(backend.empty, x, adapters, batch))


def _linear(backend: CudaBackend, x: Tensor, matrix: Matrix, more: Tensor | None) -> Tensor:
    if isinstance(matrix, Packed):
        return _packed_linear(backend, x, matrix, more)
    if isinstance(matrix, RouterMatrix):
        return _router_logits(backend, x, matrix, more)
    width, is_ours = matrix.count * matrix.outputs, backend.is_invariant or matrix.count > 1
    if not is_ours and matrix.activation is Activation.NONE and more is None:
        return functional.linear(x, matrix.weight, matrix.bias)[:, :width]
    out = backend.empty(len(x), aligned(width), dtype=backend.dtype)[:, :width]
    if is_ours:
        matmul(out, x, matrix, backend.chip, more)
    else:
        product = functional.linear(x, matrix.weight, matrix.bias)
        activate(out, product, matrix.activation, more)
    return out


def _router_logits(
    backend: CudaBackend, x: Tensor, matrix: RouterMatrix, more: Tensor | None
) -> Tensor:
    if x.dtype != matrix.weight.dtype:
        x = backend.join([x], is_residual=True)
    out = backend.empty(len(x), len(matrix.weight), dtype=torch.float32)[:, : matrix.outputs]
    matmul(out, x, matrix, backend.chip, more)
    return out


def _packed_linear(backend: CudaBackend, x: Tensor, matrix: Packed, more: Tensor | None) -> Tensor:
    if matrix.order is not None:
        given, x = x, backend.empty(len(x), len(matrix.order), dtype=x.dtype)
        packed_lookup.reorder(x, given, matrix.order)
    out = backend.empty(len(x), aligned(matrix.outputs), dtype=backend.dtype)[:, : matrix.outputs]
    packed_linear.matmul(backend.empty, out, x, matrix, backend.chip, more)
    return out
