"""The activations that follow cuBLAS, and a product whose bits do not depend on the batch."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.parameters import Activation, Matrix

_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_GELU = tl.constexpr(Activation.GELU.value)
_SILU = tl.constexpr(Activation.SILU.value)
_GATED_SILU = tl.constexpr(Activation.GATED_SILU.value)
_GATED_GELU = tl.constexpr(Activation.GATED_GELU.value)


def activate(out: Tensor, x: Tensor, activation: Activation, addend: Tensor | None) -> None:
    """Applies the activation to `x` plus `addend`, which is laid out like `x`."""
    rows, width = out.shape
    columns = min(triton.next_power_of_2(width), 1024)
    height = 1024 // columns
    grid = triton.cdiv(rows, height), triton.cdiv(width, columns)
    _activate[grid](
        *(out, x, addend, rows, width, out.stride(0), x.stride(0)),
        *(activation.value, activation.is_gated, height, columns),
        **EXACT,
    )


@triton.jit(do_not_specialize=["rows"])
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    addend: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = row * X_STRIDE + column
    y = nonlinearity(
        _plus(tl.load(x + at, inside, 0.0).to(tl.float32), addend, at, inside), ACTIVATION
    )
    if GATED:
        y *= _plus(tl.load(x + at + WIDTH, inside, 0.0).to(tl.float32), addend, at + WIDTH, inside)
    tl.store(out + row * OUT_STRIDE + column, y, inside)


@triton.jit
def _plus(x: tl.tensor, more: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if more is not None:
        x += tl.load(more + at, mask, 0.0).to(tl.float32)
    return x


@triton.jit
def nonlinearity(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if (ACTIVATION == _GATED_SILU) | (ACTIVATION == _SILU):
        x *= tl.sigmoid(x)
    if (ACTIVATION == _GATED_GELU) | (ACTIVATION == _GELU_TANH):  # (1 + tanh(z)) / 2 is sigmoid(2z)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if ACTIVATION == _GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x


@dataclass(frozen=True)
class _Tile:
    rows: int
    columns: int  # of the weight; a gated tile has half as many outputs
    warps: int
    stages: int


# Largest first. Each has the 64 rows that wgmma needs, so that all use the same instruction.
_TILES = (_Tile(128, 256, 8, 4), _Tile(128, 128, 8, 4), _Tile(64, 128, 4, 4), _Tile(64, 32, 4, 8))
DEPTH_BYTES = 128  # of each row, in one turn of the loop; the same in every tile
_BAND = tl.constexpr(8)  # rows of tiles that run together, and so share weights in the L2 cache


def matmul(
    out: Tensor, x: Tensor, matrix: Matrix, chip: DeviceProperties, addend: Tensor | None
) -> None:
    """Multiplies. An output is one running sum over the inputs, in order, whatever its tile."""
    rows, gated = len(x), matrix.activation.is_gated
    tile = _choose_tile(rows, len(matrix.weight), x.element_size(), chip)
    columns = tile.columns // 2 if gated else tile.columns
    stage_bytes = (tile.rows + tile.columns) * DEPTH_BYTES
    _matmul[(triton.cdiv(rows, tile.rows) * triton.cdiv(matrix.outputs, columns), matrix.count)](
        out,
        x,
        matrix.weight,
        matrix.bias,
        addend,
        rows,
        matrix.inputs,
        matrix.outputs,
        out.stride(0),
        x.stride(0),
        x.shape[1] // matrix.count,
        0 if addend is None else addend.stride(0),
        matrix.activation.value,
        gated,
        tile.rows,
        columns,
        DEPTH_BYTES // x.element_size(),
        num_warps=tile.warps,
        num_stages=min(tile.stages, chip.shared_memory // stage_bytes),
        **EXACT,
    )


def _choose_tile(rows: int, columns: int, item_size: int, chip: DeviceProperties) -> _Tile:
    """Returns the largest that keeps most multiprocessors busy. It changes at powers of two."""
    rows = max(triton.next_power_of_2(rows), 64)
    for tile in _TILES if item_size == 2 else ():  # fp32 has no tensor cores to feed
        programs = rows // tile.rows * triton.cdiv(columns, tile.columns)
        if programs >= 0.7 * chip.multiprocessors:
            return tile
    return _TILES[-1]


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    X_PART: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first_row, first_column = place(rows, OUTPUTS, ROWS, COLUMNS)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    has_row, has_column = row < rows - first_row, column < OUTPUTS - first_column
    matrix = tl.program_id(1).to(tl.int64)
    x += first_row.to(tl.int64) * X_STRIDE + matrix * X_PART
    weight += (matrix * (2 * OUTPUTS if GATED else OUTPUTS) + first_column) * INPUTS
    sums, values = multiply(
        x, row * X_STRIDE, has_row, weight, has_column, INPUTS, OUTPUTS, GATED, ROWS, COLUMNS, DEPTH
    )
    finish(
        *(out + matrix * OUTPUTS, sums, values, bias, addend, first_row, first_column),
        *(rows, OUTPUTS, OUT_STRIDE, ADDEND_STRIDE, ACTIVATION, GATED),
    )


@triton.jit
def place(
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The first row and column of this program's tile."""
    band_tiles = _BAND * tl.cdiv(WIDTH, COLUMNS)
    top, within = tl.program_id(0) // band_tiles * _BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, _BAND)
    return (top + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def finish(
    out: tl.tensor,
    sums: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Stores a tile of sums, after the bias, the addend and the activation."""
    row = tl.arange(0, sums.shape[0])[:, None]
    column = first_column + tl.arange(0, sums.shape[1])[None, :]
    has_column = column < OUTPUTS
    at = (first_row.to(tl.int64) + row) * ADDEND_STRIDE + column
    inside = (row < rows - first_row) & has_column
    y = nonlinearity(_plus(_plus(sums, bias, column, has_column), addend, at, inside), ACTIVATION)
    if GATED:
        y *= _plus(_plus(values, bias, OUTPUTS + column, has_column), addend, at + OUTPUTS, inside)
    tl.store(out + first_row.to(tl.int64) * OUT_STRIDE + row * OUT_STRIDE + column, y, inside)


@triton.jit
def multiply(
    x: tl.tensor,
    starts: tl.tensor,  # [rows, 1]: where each row begins in `x`
    has_row: tl.tensor,
    weight: tl.tensor,  # the tile's first row
    has_column: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Returns a tile of sums; and if it is gated, the tile of values that goes with it."""
    depth, column = tl.arange(0, DEPTH), tl.arange(0, COLUMNS)[None, :]
    x_at, weight_at = starts + depth[None, :], column * INPUTS + depth[:, None]
    sums, values = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for base in range(0, INPUTS, DEPTH):
        x_mask, weight_mask = has_row, has_column
        if INPUTS % DEPTH:
            x_mask &= depth[None, :] < INPUTS - base
            weight_mask &= depth[:, None] < INPUTS - base
        inputs = tl.load(x + base + x_at, x_mask, 0.0)
        sums = tl.dot(inputs, tl.load(weight + base + weight_at, weight_mask, 0.0), sums, "ieee")
        if GATED:
            second = tl.load(weight + OUTPUTS * INPUTS + base + weight_at, weight_mask, 0.0)
            values = tl.dot(inputs, second, values, "ieee")
    return sums, values
