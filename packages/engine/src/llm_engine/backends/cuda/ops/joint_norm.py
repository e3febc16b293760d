"""The Triton kernels of the norms over all heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.ops import joint_norm as ops

_TILE = 1024


@ops.mean_squares.register("cuda")
def mean_squares(backend: CudaBackend, qkv: Tensor, norm: ops.JointNorm) -> Tensor:
    out = backend.empty(len(qkv), 2, dtype=torch.float32)
    sizes = norm.queries, norm.keys, norm.all_queries, norm.all_keys
    _mean_squares[(len(qkv),)](out, qkv, out.stride(0), qkv.stride(0), *sizes, _TILE, **EXACT)
    return out


@triton.jit
def _mean_squares(
    out: tl.tensor,
    qkv: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    ALL_QUERIES: tl.constexpr,
    ALL_KEYS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own, at = qkv + row * STRIDE, out + row * OUT_STRIDE
    tl.store(at, _sum_of_squares(own, QUERIES, TILE) / ALL_QUERIES)
    tl.store(at + 1, _sum_of_squares(own + QUERIES, KEYS, TILE) / ALL_KEYS)


@triton.jit
def _sum_of_squares(x: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((TILE,), tl.float32)
    for first in tl.static_range(0, SIZE, TILE):
        column = first + tl.arange(0, TILE)
        own = tl.load(x + column, column < SIZE, 0.0).to(tl.float32)
        sums = tl.fma(own, own, sums)
    return tl.sum(sums)


@ops.joint_norm.register("cuda")
def joint_norm(backend: CudaBackend, qkv: Tensor, squares: Tensor, norm: ops.JointNorm) -> None:
    width = len(norm.weight)
    _joint_norm[(len(qkv), triton.cdiv(width, _TILE))](
        *(qkv, squares, norm.weight, norm.eps, qkv.stride(0), squares.stride(0)),
        *(norm.queries, width, _TILE),
        **EXACT,
    )


@triton.jit
def _joint_norm(
    qkv: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    SQUARES_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, own, inside = qkv + row * STRIDE + column, squares + row * SQUARES_STRIDE, column < WIDTH
    scale = tl.rsqrt(tl.where(column < QUERIES, tl.load(own), tl.load(own + 1)) + eps)
    x = tl.load(at, inside).to(tl.float32)
    tl.store(at, x * scale * tl.load(weight + column, inside), inside)
