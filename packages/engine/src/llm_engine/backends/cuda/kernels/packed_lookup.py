"""The rows of a quantized table, and inputs in the order of a quantized matrix's columns."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.codes import weights
from llm_engine.backends.cuda.packed import Packed

_TOKENS, _COLUMNS = 8, 256


def embed(out: Tensor, ids: Tensor, table: Packed) -> None:
    _embed[(triton.cdiv(len(ids), _TOKENS), table.form.turns)](
        *(out, ids, *table.operands, table.order, table.first, len(ids), table.inputs, _TOKENS),
        **EXACT,
    )


@triton.jit(do_not_specialize=["first", "tokens"])
def _embed(
    out: tl.tensor,
    ids: tl.tensor,
    codes: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    F: tl.constexpr,
    order: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row, turn = tl.load(ids + token, token < tokens, -1) - first, tl.program_id(1)
    is_held = (row >= 0) & (row < F.rows)
    column = turn * F.depth + tl.arange(0, F.depth)[None, :]
    if F.is_decoded:
        values = weights(codes, scales, zeros, row, is_held, turn, F, tl.float32)
    else:
        at = codes + row.to(tl.int64) * F.stride + column
        values = tl.load(at, is_held & (column < F.inputs), 0.0).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + turn * F.depth // F.group * F.rows + row, is_held, 0.0)
    if factors is not None:
        values *= tl.load(factors + row, is_held, 0.0)
    if order is not None:
        column = tl.load(order + column, column < F.inputs, -1)
    tl.store(
        out + token * WIDTH + column, values, (token < tokens) & (column >= 0) & (column < WIDTH)
    )


def reorder(out: Tensor, x: Tensor, order: Tensor) -> None:
    """out = x[:, order], with zeros for -1."""
    _reorder[(triton.cdiv(len(x), _TOKENS), triton.cdiv(len(order), _COLUMNS))](
        out, x, order, *out.shape, x.stride(0), _TOKENS, _COLUMNS, **EXACT
    )


@triton.jit(do_not_specialize=["tokens"])
def _reorder(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = tl.load(order + column, column < WIDTH, -1)
    values = tl.load(x + token * X_STRIDE + source, (token < tokens) & (source >= 0), 0.0)
    tl.store(out + token * WIDTH + column, values, (token < tokens) & (column < WIDTH))
