"""Products whose bits do not depend on the batch.

A matrix with too few rows to fill the device is cut into segments of inputs, by its shape alone.
In a small batch each segment has its own programs, and a second kernel adds up their sums. In a
large one a program takes them in turn, and adds them in the same order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.kernels.activation import finish
from llm_engine.backends.cuda.kernels.overlap import overlapping, wait_for_inputs
from llm_engine.backends.cuda.kernels.products import (
    Operands,
    choose_tile,
    launch_options,
    multiply,
    outputs,
    place,
)
from llm_engine.backends.cuda.kernels.rounding import round_rows
from llm_engine.backends.cuda.packed import Packed
from llm_engine.backends.cuda.tiles import Tile, Tiles

MOST_UNROLL = 4  # a segment is a multiple of so many turns
_UNIT = tl.constexpr(MOST_UNROLL)
_FEWEST_TURNS = 8  # in a segment; fewer would not fill the pipeline of loads
_MOST_SEGMENTS = 8
_MOST_TOKENS_WITHOUT_TMA = 128  # the addresses of more would spill
_MOST_SIDE_WITH_EXTRAS = 128  # a larger tile has no registers for an odd width or what is added
_MERGED_TOKENS, _MERGED_ROWS = 4, 256

# `out`, the bias, the addend, the matrix's factors and the tokens' scales.
Ending = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]


@dataclass(frozen=True)
class _Shape:
    """The constants of a product that are not its matrix's or its tile's."""

    segments: int
    outputs: int
    out_stride: int
    addend_stride: int
    x_stride: int
    x_part: int  # the columns of `x` for each matrix of a stack
    activation: int
    is_gated: bool


def matmul(
    allocate: Callable[..., Tensor],
    out: Tensor,
    x: Tensor,
    matrix: Packed,
    tiles: Tiles,
    addend: Tensor | None,
) -> None:
    tokens, form, scales = len(x), matrix.form, None
    if form.family == "fp8":
        x, scales = round_rows(allocate, x)
    segments = count_segments(matrix, tiles.chip)
    tile = choose_tile(tiles, "in segments" * (segments > 1), tokens, matrix, x.element_size())
    if tile.tma and not (matrix.count == 1 and _is_aligned(x)):
        tile = replace(tile, tma=False, tokens=min(tile.tokens, _MOST_TOKENS_WITHOUT_TMA))
    if matrix.outputs % 8 or matrix.bias is not None or addend is not None:
        most = _MOST_SIDE_WITH_EXTRAS
        tile = replace(tile, tokens=min(tile.tokens, most), rows=min(tile.rows, most))
    shape = _Shape(
        *(segments, matrix.outputs, out.stride(0), 0 if addend is None else addend.stride(0)),
        *(x.stride(0), x.shape[1] // matrix.count),
        *(matrix.activation.value, matrix.activation.is_gated),
    )
    is_split = tile.split and segments > 1
    parts = allocate(segments * tokens, form.rows, dtype=torch.float32) if is_split else None
    inputs: object = x
    weight: object = matrix.weight
    if tile.tma:
        inputs = TensorDescriptor.from_tensor(x, [tile.tokens, form.depth])
    if tile.tma and not form.is_decoded:
        weight = TensorDescriptor.from_tensor(matrix.weight, [tile.rows, form.depth])
    count = triton.cdiv(tokens, tile.tokens) * triton.cdiv(form.rows, tile.rows)
    ending = out, matrix.bias, addend, matrix.factors, scales, parts, tokens, form, shape

    def launch(tile: Tile) -> None:
        programs = min(count, tiles.chip.multiprocessors) if tile.persistent else count
        _matmul[(programs, segments if is_split else 1, matrix.count)](
            inputs, weight, matrix.scales, matrix.zeros, *ending, tile, **launch_options(tile)
        )

    try:
        launch(tile)
    except triton.OutOfResources:  # an odd width's ending may not fit beside a persistent pipeline
        launch(replace(tile, persistent=False))
    if is_split:
        grid = triton.cdiv(tokens, _MERGED_TOKENS), triton.cdiv(form.rows, _MERGED_ROWS)
        _add_segments[grid](*ending, _MERGED_TOKENS, _MERGED_ROWS, **overlapping())


def count_segments(matrix: Packed, chip: DeviceProperties) -> int:
    """Returns enough to fill the device in a small batch.

    Decoding takes two programs on each multiprocessor. Other weights need none if the narrowest
    tile fills most of it, and segments would cost them the largest tile.
    """
    form, multiprocessors = matrix.form, chip.multiprocessors
    if matrix.count > 1:
        return 1
    if form.is_decoded:
        wanted = round(2 * multiprocessors / triton.cdiv(form.rows, 64))
    elif triton.cdiv(form.rows, 32) < 0.7 * multiprocessors:
        wanted = triton.cdiv(multiprocessors, triton.cdiv(form.rows, 64))
    else:
        wanted = 1
    wanted = triton.next_power_of_2(max(wanted, 1))  # so that segments tend to be equal
    return max(1, min(wanted, form.turns // _FEWEST_TURNS, _MOST_SEGMENTS))


def _is_aligned(x: Tensor) -> bool:
    """Whether its rows begin where a tensor descriptor needs them to."""
    return not any(int(n) * x.element_size() % 16 for n in (x.storage_offset(), x.stride(0)))


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    factors: tl.tensor,
    token_scales: tl.tensor,
    parts: tl.tensor,  # [segments, tokens, rows], or None if a program takes all the segments
    tokens: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    wait_for_inputs(ADMITS_NEXT=not F.is_decoded)
    operands = (weight, factors, scales, zeros)
    ending = (out + tl.program_id(2) * S.outputs, bias, addend, factors, token_scales)
    if T.persistent:
        count = tl.cdiv(tokens, T.tokens) * tl.cdiv(F.rows, T.rows)
        for number in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
            _tile(number, x, operands, ending, parts, tokens, F, S, T)
    else:
        _tile(tl.program_id(0), x, operands, ending, parts, tokens, F, S, T)


@triton.jit
def _tile(
    number: tl.tensor,
    x: tl.tensor,
    operands: "Operands",
    ending: "Ending",
    parts: tl.tensor,
    tokens: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> None:
    matrix = tl.program_id(2)
    token_tile, first_row = place(number, tl.cdiv(tokens, T.tokens), F, T)
    first_token, token = token_tile * T.tokens, tl.arange(0, T.tokens)[:, None]
    has_token = token < tokens - first_token
    if T.tma:
        inputs = (x, first_token, has_token)
    else:
        own = x + first_token.to(tl.int64) * S.x_stride + matrix * S.x_part
        inputs = (own, token * S.x_stride, has_token)
    if S.segments == 1:
        sums = multiply(inputs, operands, matrix, first_row, 0, F.turns, F, T)
    else:
        sums = tl.full((T.tokens, T.rows), 0, tl.float32)
        for i in tl.range(S.segments if parts is None else 1, disable_licm=True):
            segment = tl.program_id(1) + i
            begin, end = _first_turn(segment, F, S), _first_turn(segment + 1, F, S)
            tl.assume(begin < end)  # or ptxas may make each wgmma wait for the one before
            sums += multiply(inputs, operands, matrix, first_row, begin, end, F, T)
    if parts is None:
        _end(ending, sums, matrix, first_token, first_row, tokens, F, S)
    else:
        row = first_row + tl.arange(0, T.rows)[None, :]
        at = (tl.program_id(1) * tokens + first_token + token) * F.rows + row
        tl.store(parts + at, sums, has_token & (row < F.rows))


@triton.jit
def _first_turn(segment: tl.tensor, F: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return tl.minimum(segment * tl.cdiv(F.turns, _UNIT) // S.segments * _UNIT, F.turns)


@triton.jit(do_not_specialize=["tokens"])
def _add_segments(
    out: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    factors: tl.tensor,
    token_scales: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    wait_for_inputs()
    first_token, first_row = tl.program_id(0) * TOKENS, tl.program_id(1) * ROWS
    token = first_token + tl.arange(0, TOKENS)[:, None]
    row = first_row + tl.arange(0, ROWS)[None, :]
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    SEGMENTS: tl.constexpr = S.segments
    for segment in tl.static_range(SEGMENTS):
        at = (segment * tokens + token) * F.rows + row
        sums += tl.load(parts + at, (token < tokens) & (row < F.rows), 0.0)
    _end((out, bias, addend, factors, token_scales), sums, 0, first_token, first_row, tokens, F, S)


@triton.jit
def _end(
    ending: "Ending",
    sums: tl.tensor,
    matrix: tl.tensor,
    first_token: tl.tensor,
    first_row: tl.tensor,
    tokens: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
) -> None:
    token = first_token + tl.arange(0, sums.shape[0])[:, None]
    scales = None if ending[4] is None else tl.load(ending[4] + token, token < tokens, 0.0)
    sums, values = outputs(sums, ending[3], scales, matrix, first_row, F, S.is_gated)
    finish(
        *(ending[0], sums, values, ending[1], ending[2]),
        *(first_token, first_row // (2 if S.is_gated else 1), tokens),
        *(S.outputs, S.out_stride, S.addend_stride, S.activation, S.is_gated),
    )
