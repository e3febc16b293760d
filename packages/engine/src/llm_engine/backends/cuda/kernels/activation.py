"""What follows a product: the bias, an adapter's addend and the activation."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.parameters import Activation

_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_GELU = tl.constexpr(Activation.GELU.value)
_SILU = tl.constexpr(Activation.SILU.value)
_GATED_SILU = tl.constexpr(Activation.GATED_SILU.value)
_GATED_GELU = tl.constexpr(Activation.GATED_GELU.value)
_SQUARED_RELU = tl.constexpr(Activation.SQUARED_RELU.value)
_RELU = tl.constexpr(Activation.RELU.value)
_GATED_EXACT_GELU = tl.constexpr(Activation.GATED_EXACT_GELU.value)
_GATED_CLAMPED = tl.constexpr(Activation.GATED_CLAMPED.value)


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
        values = tl.load(x + at + WIDTH, inside, 0.0).to(tl.float32)
        y *= gated_value(_plus(values, addend, at + WIDTH, inside), ACTIVATION)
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
    if (ACTIVATION == _GATED_EXACT_GELU) | (ACTIVATION == _GELU):
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    if ACTIVATION == _RELU:
        x = tl.where(x < 0, 0.0, x)
    if ACTIVATION == _SQUARED_RELU:
        x = tl.where(x < 0, 0.0, x * x)  # a maximum would hide NaN
    if ACTIVATION == _GATED_CLAMPED:
        x = tl.where(x > 7, 7.0, x)
        x *= tl.sigmoid(1.702 * x)
    return x


@triton.jit
def gated_value(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns what a gate's `nonlinearity` multiplies."""
    if ACTIVATION == _GATED_CLAMPED:
        x = tl.where(x > 7, 7.0, tl.where(x < -7, -7.0, x)) + 1
    return x


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Returns log(1 + exp(x)). It corrects for the rounding of that sum, as `log1p` would."""
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(kept == 0, small, tl.log(1 + small) * (small / kept))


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
        values = _plus(values, bias, OUTPUTS + column, has_column)
        y *= gated_value(_plus(values, addend, at + OUTPUTS, inside), ACTIVATION)
    tl.store(out + first_row.to(tl.int64) * OUT_STRIDE + row * OUT_STRIDE + column, y, inside)
