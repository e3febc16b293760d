"""The inner loop of a product, for each form of weights. Linear layers and experts share it.

An output is one running sum over its turns, in order, whatever its tile. The left operand has at
least the 64 rows that wgmma needs, so that every tile uses the same instruction.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from llm_engine.backends.cuda.kernels.codes import weights
from llm_engine.backends.cuda.kernels.overlap import overlapping
from llm_engine.backends.cuda.packed import TURN_BYTES, Packed
from llm_engine.backends.cuda.tiles import Tile, Tiles

# Of a tile's tokens: the matrix or descriptor that has them; [tokens, 1] where each begins in the
# matrix, or for a descriptor the first one's number; and [tokens, 1] which exist.
Inputs = tuple[tl.tensor, tl.tensor, tl.tensor]
# `Packed.operands`, with the weights perhaps as a descriptor.
Operands = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]

_BAND = tl.constexpr(8)  # rows of tiles that run together, and so share weights in the L2 cache
_EPILOGUE_BYTES = 2**15  # of shared memory, beside a persistent pipeline


def choose_tile(tiles: Tiles, kind: str, tokens: int, matrix: Packed, item_size: int) -> Tile:
    """Returns the table's tile, within the matrix and the card. `item_size` is that of `x`."""
    form, chip = matrix.form, tiles.chip
    kernel = "fp32" if item_size == 4 else f"{form.family} {kind}".strip()
    if kernel == "fp8" and form.has_block_scales:  # which leave no registers for the widest tiles
        kernel = "fp8 in blocks"
    tile = tiles.choose(kernel, tokens, form.rows * matrix.count)
    rows, room = min(tile.rows, max(triton.next_power_of_2(form.rows), 64)), chip.shared_memory
    if form.is_decoded:
        groups = 2 * form.parts * item_size  # bytes of a row's scales and zeros, at most
        stage = tile.tokens * form.depth * item_size + rows * (4 * form.words + groups)
        room = room * tile.warps // 8  # four warps leave room for a tile that decodes meanwhile
    else:
        stage = ((tile.tokens + rows) * TURN_BYTES + 4 * rows * form.has_block_scales) * tile.unroll
        room -= tile.persistent * _EPILOGUE_BYTES
    return replace(tile, rows=rows, stages=max(2, min(tile.stages, room // stage)))


def launch_options(tile: Tile) -> dict[str, Any]:
    return {"num_warps": tile.warps, "num_stages": tile.stages, **overlapping()}


@triton.jit
def place(
    number: tl.tensor, token_tiles: tl.tensor, F: tl.constexpr, T: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """A tile's number along the tokens, and its first row of the weight."""
    band_tiles = _BAND * tl.cdiv(F.rows, T.rows)
    top, within = number // band_tiles * _BAND, number % band_tiles
    height = tl.minimum(token_tiles - top, _BAND)
    return top + within % height, within // height * T.rows


@triton.jit
def multiply(
    inputs: "Inputs",
    operands: "Operands",
    matrix: tl.tensor,
    first_row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows]: the sums over the turns from `begin` to `end`, without the factors."""
    # On Hopper only the left operand can be in registers, and only the right one can be narrow.
    # A thread has only two rows of the left one, and so needs only two of their scales.
    SWAPS: tl.constexpr = F.is_decoded or T.tokens < 64 or (F.has_block_scales and T.rows >= 64)
    # Unless the loop itself has stages, Triton loads ahead only what goes into a product.
    STAGES: tl.constexpr = T.stages if F.has_block_scales else None
    UNROLL: tl.constexpr = T.unroll
    sums = tl.full((T.rows if SWAPS else T.tokens, T.tokens if SWAPS else T.rows), 0, tl.float32)
    for first in tl.range(begin, end, T.unroll, num_stages=STAGES):
        for i in tl.static_range(UNROLL):
            x = _load_inputs(inputs, first + i, F, T)
            tile = _load_weights(operands, matrix, first_row, first + i, F, T, x.dtype)
            left, right = (tile, tl.trans(x)) if SWAPS else (x, tl.trans(tile))
            if F.is_decoded:
                sums = _awaited(tl.dot(left, right, sums, "ieee"))
            elif not F.has_block_scales:
                sums = tl.dot(left, right, sums, "ieee")
            else:
                row, group = first_row + tl.arange(0, T.rows), (first + i) * F.depth // F.group
                at = operands[2] + (matrix * F.groups + group) * F.rows + row
                scales = tl.load(at, (row < F.rows) & (group < F.groups), 0.0)
                sums = tl.fma(tl.dot(left, right), tl.expand_dims(scales, 1 if SWAPS else 0), sums)
    return tl.trans(sums) if SWAPS else sums


@triton.jit
def outputs(
    sums: tl.tensor,  # [tokens, rows]
    factors: tl.tensor,
    token_scales: tl.tensor,  # [tokens, 1]
    matrix: tl.tensor,
    first_row: tl.tensor,
    F: tl.constexpr,
    GATED: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """Applies the scales. Returns the products, or for a gated matrix the gates and values."""
    if factors is not None:
        row = first_row + tl.arange(0, sums.shape[1])[None, :]
        sums *= tl.load(factors + matrix * F.rows + row, row < F.rows, 0.0)
    if token_scales is not None:
        sums *= token_scales
    values = sums
    if GATED:
        sums, values = tl.split(sums.reshape(sums.shape[0], sums.shape[1] // 2, 2))
    return sums, values


@triton.jit
def _awaited(sums: tl.tensor) -> tl.tensor:
    """Returns the same sums. Since they are used, their wgmma ends within its turn.

    Otherwise the next turn's weights can be decoded into registers that it is still reading: with
    Triton 3.6 that happens even with ptxas 13.4. Adding -0 leaves no instruction.
    """
    return tl.fma(sums, 1.0, tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _load_inputs(inputs: "Inputs", turn: tl.tensor, F: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    x, starts, has_token = inputs
    if T.tma:
        tile = x.load([starts, turn * F.depth])
    else:
        tile = _load_turn(x, starts, has_token, turn, F, T)
    return tile


@triton.jit
def _load_weights(
    operands: "Operands",
    matrix: tl.tensor,
    first_row: tl.tensor,
    turn: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    weight, scales, zeros = operands[0], operands[2], operands[3]
    row, wide = tl.arange(0, T.rows)[:, None], matrix.to(tl.int64)
    if F.is_decoded:
        weight += wide * (F.turns * F.rows * F.words)
        if scales is not None:
            scales += wide * (F.groups * F.rows)
        if zeros is not None:
            zeros += wide * (F.groups * F.rows)
        row += first_row
        tile = weights(weight, scales, zeros, row, row < F.rows, turn, F, TYPE)
    elif T.tma:
        tile = weight.load([matrix * F.rows + first_row, turn * F.depth])
    else:
        weight += (wide * F.rows + first_row) * F.stride
        tile = _load_turn(weight, row * F.stride, row < F.rows - first_row, turn, F, T)
    return tile


@triton.jit
def _load_turn(
    base: tl.tensor,
    starts: tl.tensor,
    mask: tl.tensor,
    turn: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, F.depth)[None, :]
    if F.inputs < (F.turns + T.unroll - 1) // T.unroll * T.unroll * F.depth:
        mask &= column < F.inputs - turn * F.depth
    return tl.load(base + turn * F.depth + (starts + column), mask, 0.0)
