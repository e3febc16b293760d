"""The Triton kernels of gates on a sublayer's result, and of the soft cap of logits."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.activation import softplus
from llm_engine.backends.cuda.kernels.soft_cap import soft_capped
from llm_engine.backends.ops import gates as ops

_TILE = 1024


@ops.output_gate.register("cuda")
def output_gate(backend: CudaBackend, x: Tensor, gate: Tensor, is_softplus: bool = False) -> None:
    each = x.shape[1] // gate.shape[1]
    _output_gate[(len(x), triton.cdiv(x.shape[1], _TILE))](
        x, gate, x.stride(0), gate.stride(0), x.shape[1], each, is_softplus, _TILE, **EXACT
    )


@triton.jit
def _output_gate(
    x: tl.tensor,
    gate: tl.tensor,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,  # columns that a gate serves
    IS_SOFTPLUS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, own, inside = x + row * X_STRIDE + column, gate + row * GATE_STRIDE, column < WIDTH
    gates = (tl.load(own) if EACH == WIDTH else tl.load(own + column // EACH, inside)).to(
        tl.float32
    )
    factors = softplus(gates) if IS_SOFTPLUS else tl.sigmoid(gates)
    tl.store(at, tl.load(at, inside).to(tl.float32) * factors, inside)


@ops.soft_cap.register("cuda")
def soft_cap(backend: CudaBackend, x: Tensor, cap: float) -> None:
    grid = len(x), triton.cdiv(x.shape[1], _TILE)
    _soft_cap[grid](x, x.stride(0), x.shape[1], float(cap), _TILE, **EXACT)


@triton.jit
def _soft_cap(
    x: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, CAP: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = x + row * STRIDE + column, column < WIDTH
    tl.store(at, soft_capped(tl.load(at, inside, 0.0).to(tl.float32), CAP), inside)


@ops.gated_norm.register("cuda")
def gated_norm(backend: CudaBackend, x: Tensor, gate: Tensor, norm: ops.GatedNorm) -> Tensor:
    out, runs = backend.empty(*x.shape, dtype=backend.dtype), x.shape[1] // norm.size
    columns = triton.next_power_of_2(norm.size)
    height = max(1, _TILE // columns)
    _gated_norm[(triton.cdiv(len(x) * runs, height),)](
        *(out, x, gate, norm.weight, norm.eps, len(x), x.stride(0), gate.stride(0)),
        *(runs, norm.size, norm.gates_first, norm.is_sigmoid, height, columns),
        num_warps=min(height * columns // 256, 16),
        **EXACT,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    RUNS: tl.constexpr,  # in a token's row
    SIZE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of the tile is one run of columns."""
    run, within = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    token, column = (run // RUNS).to(tl.int64), run % RUNS * SIZE + within[None, :]
    inside = (token < tokens) & (within[None, :] < SIZE)
    y = tl.load(x + token * X_STRIDE + column, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * GATE_STRIDE + column, inside, 0.0).to(tl.float32)
    gates = tl.sigmoid(gates) if IS_SIGMOID else gates * tl.sigmoid(gates)
    if GATES_FIRST:
        y *= gates
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / SIZE + eps)
    y *= tl.load(weight + column, inside, 0.0)
    if not GATES_FIRST:
        y *= gates
    tl.store(out + token * (RUNS * SIZE) + column, y, inside)
