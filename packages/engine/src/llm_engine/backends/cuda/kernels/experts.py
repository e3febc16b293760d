"""A mixture of experts. No launch depends on the routing, so a graph can hold them all.

A pair is a row and one of its experts. Each expert's programs go through its own pairs. A pair
whose expert is not among the matrices is in no list, and is left out of the sum.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.kernels import EXACT, aligned
from llm_engine.backends.cuda.kernels.codes import multiply_packed, outputs
from llm_engine.backends.cuda.kernels.linear import DEPTH_BYTES, multiply, nonlinearity
from llm_engine.backends.cuda.kernels.packed_linear import MEDIUM, SMALL
from llm_engine.backends.cuda.packed import Packed
from llm_engine.backends.parameters import Matrix, Routing

_TILE = 1024
_CLOSED = tl.constexpr(float("-inf"))


def experts(
    allocate: Callable[..., Tensor],
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    up: Matrix,
    down: Matrix,
    chip: DeviceProperties,
) -> Tensor:
    rows, chosen, count = len(x), routing.chosen, up.count
    ids = allocate(rows * chosen, dtype=torch.int32)
    weights = allocate(rows * chosen, dtype=torch.float32)
    size = logits.shape[1] // routing.groups
    _route[(rows,)](
        *(ids, weights, logits, routing.bias, routing.factor, logits.stride(0), chosen),
        *(routing.is_sigmoid, routing.normalizes, routing.groups, routing.chosen_groups, size),
        *map(triton.next_power_of_2, (routing.groups, size)),
        num_warps=1,
        **EXACT,
    )
    members, counts = allocate(count * rows, dtype=torch.int32), allocate(count, dtype=torch.int32)
    _list_pairs[(count,)](members, counts, ids, up.first, rows, chosen, _TILE, **EXACT)
    for matrix, sharing in ((up, chosen), (down, 1)):
        out = allocate(rows * chosen, aligned(matrix.outputs), dtype=x.dtype)[:, : matrix.outputs]
        # One tile for any batch, so that a row's bits never depend on the others.
        height, columns = (64, 64) if x.element_size() == 2 else (16, 32)
        operands: tuple[object, ...] = matrix.weight, None, None, None, None
        options = {"num_stages": 4}
        if isinstance(matrix, Packed):  # its tiles all give the same bits
            is_few = triton.next_power_of_2(rows) * chosen <= SMALL.tokens * logits.shape[1]
            tile = SMALL if is_few or x.element_size() == 4 else MEDIUM
            height, columns = tile.tokens, tile.rows // (2 if matrix.activation.is_gated else 1)
            operands, options = matrix.operands, tile.options(matrix.form, x.element_size(), chip)
        _grouped[(triton.cdiv(matrix.outputs, columns), count)](
            *(out, x, *operands, members, counts, rows, sharing, matrix.inputs, matrix.outputs),
            *(out.stride(0), x.stride(0), matrix.activation.value, matrix.activation.is_gated),
            *(height, columns, DEPTH_BYTES // x.element_size()),
            **options,
            **EXACT,
        )
        x = out
    out = allocate(rows, aligned(down.outputs), dtype=x.dtype)[:, : down.outputs]
    _combine[(rows, triton.cdiv(down.outputs, _TILE))](
        out, x, weights, ids, up.first, count, chosen, down.outputs, x.stride(0), _TILE, **EXACT
    )
    return out


@triton.jit
def _route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Chooses a row's experts. A row of the tile is a group of experts."""
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    expert, exists = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    x = tl.load(logits + token * STRIDE + expert, exists, _CLOSED).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    keys = scores
    if bias is not None:
        keys += tl.load(bias + expert, exists, 0.0)
    # A row that is not finite still needs experts that exist.
    keys = tl.where(exists, tl.where(keys == keys, keys, 0.0), _CLOSED)
    if CHOSEN_GROUPS < GROUPS:
        worths = tl.max(keys, 1, keep_dims=True)
        if SIGMOID and SIZE > 1:
            best = tl.min(tl.where(keys == worths, member, COLUMNS), 1, keep_dims=True)
            worths += tl.max(tl.where(member == best, _CLOSED, keys), 1, keep_dims=True)
        keys = tl.where(_best(worths, group, CHOSEN_GROUPS), keys, _CLOSED)
    is_chosen = _best(keys, expert, CHOSEN) & exists
    if NORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    # Flat, since Triton 3.6 cannot compile a scan down a single column.
    ones = tl.reshape(is_chosen.to(tl.int32), (ROWS * COLUMNS,))
    place = token * CHOSEN + tl.reshape(tl.cumsum(ones), (ROWS, COLUMNS)) - 1
    tl.store(ids + place, expert, is_chosen)
    tl.store(weights + place, scores * factor, is_chosen)


@triton.jit
def _best(values: tl.tensor, numbers: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the greatest. Of equals, it takes the lower number."""
    left = values
    for _ in range(COUNT):
        is_peak = left == tl.max(left)
        left = tl.where(
            is_peak & (numbers == tl.min(tl.where(is_peak, numbers, 2**30))), _CLOSED, left
        )
    return left != values


@triton.jit(do_not_specialize=["first", "rows"])
def _list_pairs(
    members: tl.tensor,  # [experts, rows]
    counts: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    expert, total = tl.program_id(0), tl.full((), 0, tl.int32)
    for base in range(0, rows * CHOSEN, TILE):
        pair = base + tl.arange(0, TILE)
        own = tl.load(ids + pair, pair < rows * CHOSEN, -1) == first + expert
        tl.store(members + expert * rows + total + tl.cumsum(own.to(tl.int32)) - 1, pair, own)
        total += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, total)


@triton.jit(do_not_specialize=["rows"])
def _grouped(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    F: tl.constexpr,  # None unless the weights are quantized
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    SHARING: tl.constexpr,  # pairs for each row of `x`
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first_column, expert = tl.program_id(0) * COLUMNS, tl.program_id(1)
    count, column = tl.load(counts + expert), first_column + tl.arange(0, COLUMNS)[None, :]
    HALVES: tl.constexpr = 2 if GATED else 1
    if F is None:
        weight += (expert.to(tl.int64) * (HALVES * OUTPUTS) + first_column) * INPUTS
    for base in range(0, count, ROWS):
        row = base + tl.arange(0, ROWS)[:, None]
        has_row, has_column = row < count, column < OUTPUTS
        pair = tl.load(members + expert * rows + row, has_row, 0).to(tl.int64)
        starts = pair // SHARING * X_STRIDE
        if F is None:
            sums, values = multiply(
                x, starts, has_row, weight, has_column, INPUTS, OUTPUTS, GATED, ROWS, COLUMNS, DEPTH
            )
        else:
            first = HALVES * first_column
            both = multiply_packed(
                x,
                starts,
                has_row,
                weight,
                scales,
                zeros,
                expert,
                first,
                0,
                F.turns,
                F,
                HALVES * COLUMNS,
            )
            sums, values = outputs(both, factors, expert, first, F, GATED)
        y = nonlinearity(sums, ACTIVATION)
        if GATED:
            y *= values
        tl.store(out + pair * OUT_STRIDE + column, y, has_row & has_column)


@triton.jit(do_not_specialize=["first", "count"])
def _combine(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for k in tl.static_range(CHOSEN):
        pair = row * CHOSEN + k
        expert = tl.load(ids + pair) - first
        is_held = (expert >= 0) & (expert < count)
        own = tl.load(x + pair * STRIDE + column, is_held & (column < WIDTH), 0.0).to(tl.float32)
        total += tl.load(weights + pair, is_held, 0.0) * own
    tl.store(out + row * STRIDE + column, total, column < WIDTH)
