"""LoRA's two products, segmented: a program takes those rows of a tile that have its adapter."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cuda.alignment import aligned
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.parameters import Adapters

_ROWS, _COLUMNS, _RANKS, _DEPTH_BYTES = 32, 128, 16, 256


def addend(allocate: Callable[..., Tensor], x: Tensor, adapters: Adapters, batch: Batch) -> Tensor:
    """Returns what the adapters add to a matrix's sums. A row that has none gets zeros."""
    (rows, inputs), sizes, rank = x.shape, adapters.sizes, adapters.rank
    tiles, count = triton.cdiv(rows, _ROWS), len(adapters.ranks)
    common = batch.token_slots, batch.adapters, adapters.ranks, rows, len(sizes), rank
    shrunk = allocate(rows, len(sizes) * rank, dtype=x.dtype)
    _shrink[(tiles, count, len(sizes) * rank // _RANKS)](
        *(shrunk, x, adapters.a, adapters.scales, *common, inputs, aligned(inputs), x.stride(0)),
        *(_ROWS, _RANKS, _DEPTH_BYTES // x.element_size()),
        **EXACT,
    )
    out = allocate(rows, aligned(sum(sizes)), dtype=x.dtype)
    _expand[(tiles, count + 1, len(sizes) * triton.cdiv(max(sizes), _COLUMNS))](
        *(out, shrunk, adapters.b, *common, *(*sizes, 0, 0)[:3], out.stride(0)),
        *(_ROWS, _RANKS, _COLUMNS),
        **EXACT,
    )
    return out


@triton.jit
def _segment(
    adapter: tl.tensor, slots: tl.tensor, adapters: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The tile's rows, and which of them are the adapter's."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slot = tl.load(slots + row, row < rows, -1)
    return row, (row < rows) & (tl.load(adapters + slot, slot >= 0, -1) == adapter)


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    out: tl.tensor,
    x: tl.tensor,
    a: tl.tensor,
    scales: tl.tensor,
    token_slots: tl.tensor,
    adapters: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    INPUTS: tl.constexpr,
    A_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    adapter, first = tl.program_id(1), tl.program_id(2) * RANKS
    row, own = _segment(adapter, token_slots, adapters, rows, ROWS)
    part = adapter * PARTS + first // RANK
    if (tl.max(own.to(tl.int32)) == 0) | (first % RANK >= tl.load(ranks + part)):
        return
    column, depth = first + tl.arange(0, RANKS)[None, :], tl.arange(0, DEPTH)
    a += (adapter.to(tl.int64) * (PARTS * RANK) + column) * A_STRIDE + depth[:, None]
    x += row * X_STRIDE + depth[None, :]
    sums = tl.zeros((ROWS, RANKS), tl.float32)
    for base in range(0, INPUTS, DEPTH):
        inputs = tl.load(x + base, own & (depth[None, :] < INPUTS - base), 0.0)
        sums = tl.dot(inputs, tl.load(a + base, depth[:, None] < INPUTS - base, 0.0), sums, "ieee")
    tl.store(out + row * (PARTS * RANK) + column, sums * tl.load(scales + part), own)


@triton.jit(do_not_specialize=["rows"])
def _expand(
    out: tl.tensor,
    shrunk: tl.tensor,
    b: tl.tensor,
    token_slots: tl.tensor,
    adapters: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    FIRST: tl.constexpr,  # the parts' sizes
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    adapter, part = tl.program_id(1) - 1, tl.program_id(2) % PARTS
    begin = tl.where(part > 0, FIRST, 0) + tl.where(part > 1, SECOND, 0)
    end = FIRST + tl.where(part > 0, SECOND, 0) + tl.where(part > 1, THIRD, 0)
    begin += tl.program_id(2) // PARTS * COLUMNS
    row, own = _segment(adapter, token_slots, adapters, rows, ROWS)
    if (tl.max(own.to(tl.int32)) == 0) | (begin >= end):
        return
    column, depth = begin + tl.arange(0, COLUMNS)[None, :], tl.arange(0, RANKS)
    b += (adapter.to(tl.int64) * (FIRST + SECOND + THIRD) + column) * RANK + depth[:, None]
    shrunk += (row * PARTS + part) * RANK + depth[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for base in range(0, tl.load(ranks + adapter * PARTS + part, adapter >= 0, 0), RANKS):
        inputs = tl.load(shrunk + base, own, 0.0)
        sums = tl.dot(inputs, tl.load(b + base, column < end, 0.0), sums, "ieee")
    tl.store(out + row * OUT_STRIDE + column, sums, own & (column < end))
