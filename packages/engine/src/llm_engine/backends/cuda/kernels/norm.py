"""The residual addition, fused with an RMS norm or a layer norm."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.kernels.overlap import overlapping, wait_for_inputs
from llm_engine.backends.parameters import Norm


def add_norm(out: Tensor, residual: Tensor, update: Tensor | None, norm: Norm) -> None:
    rows, width = residual.shape
    columns = triton.next_power_of_2(width)
    height = max(1, 2048 // columns)
    _add_norm[(triton.cdiv(rows, height),)](
        out,
        residual,
        update,
        norm.weight,
        norm.bias,
        norm.eps,
        rows,
        width,
        residual.stride(0),
        0 if update is None else update.stride(0),
        height,
        columns,
        num_warps=min(height * columns // 256, 16),
        **overlapping(),
    )


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    UPDATE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    scale = tl.load(weight + column, column < WIDTH, 0.0)
    x = tl.load(residual + row * STRIDE + column, inside, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + row * UPDATE_STRIDE + column, inside, 0.0).to(tl.float32)
        tl.store(residual + row * STRIDE + column, x, inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * scale
    if bias is not None:
        y += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, y, inside)
