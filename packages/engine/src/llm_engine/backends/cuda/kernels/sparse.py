"""Latent attention over each token's chosen positions.

A tile is some heads of one token. The chosen keys are summed in segments, which are folded in
order. So a result has the same bits whether one program takes them all or each has its own.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from llm_engine.backends.cuda.kernels.entries import load_entries
from llm_engine.backends.cuda.kernels.softmax import fold, nothing, weigh


@dataclass(frozen=True)
class SparseTiling:
    """The constants of the kernels of sparse attention."""

    count: int  # of the positions that a token may have
    heads: int
    size: int  # of a latent
    rest: int  # the rotary part of a key
    columns: int  # these two, up to a power of two
    rest_columns: int
    block: int
    scale: float  # to scores in base 2
    rows: int  # heads in a tile
    keys: int  # in a turn of the loop
    segment: int
    segments: int
    stages: int
    converts_fp8: bool


@triton.jit
def attend_chosen(
    out: tl.tensor,
    sums: tl.tensor,  # [tokens * segments * heads, size], if each segment has its own program
    statistics: tl.tensor,  # the peak and the total of each of those
    token_slots: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    chosen: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    T: tl.constexpr,
) -> None:
    token, head, slot, end = _tile(token_slots, positions, T)
    is_whole, begin = tl.num_programs(1) == 1, tl.program_id(1) * T.segment
    if (slot < 0) | (begin >= end):
        return
    end = tl.where(is_whole, end, tl.minimum(end, begin + T.segment))
    column, rest = tl.arange(0, T.columns)[None, :], tl.arange(0, T.rest_columns)[None, :]
    own, live = queries + (token * T.heads + head[:, None]) * (T.size + T.rest), head < T.heads
    latents = tl.load(own + column, live[:, None] & (column < T.size), 0.0)
    rests = tl.load(own + T.size + rest, live[:, None] & (rest < T.rest), 0.0)
    result, folded = nothing(T.rows, T.columns), nothing(T.rows, T.columns)
    for base in tl.range(begin, end, T.keys, num_stages=T.stages, disable_licm=True):
        key = base + tl.arange(0, T.keys)
        position = tl.load(chosen + token * T.count + key, key < end, 0)
        block = tl.load(table + slot * table_stride + position // T.block, key < end, 0)
        entry = cache + (block.to(tl.int64) * T.block + position % T.block) * (T.size + T.rest)
        entry, held = entry[:, None], (key < end)[:, None]
        keys = load_entries(entry + column, held & (column < T.size), rests.dtype, T.converts_fp8)
        ends = load_entries(
            entry + T.size + rest, held & (rest < T.rest), rests.dtype, T.converts_fp8
        )
        scores = tl.dot(latents, tl.trans(keys), input_precision="ieee")
        scores = tl.fma(tl.dot(rests, tl.trans(ends), None, "ieee"), 1.0, scores)
        scores = tl.where((key < end)[None, :], scores, float("-inf"))
        if base % T.segment == 0:
            folded, result = fold(folded, result), nothing(T.rows, T.columns)
        result = weigh(result, scores, keys, T.scale)
    peak, total, weighed = fold(folded, result)
    if is_whole:
        _finish(out, token, head, total, weighed, T)
    else:
        part = (token * T.segments + tl.program_id(1)) * T.heads + head
        tl.store(sums + part[:, None] * T.size + column, weighed, live[:, None] & (column < T.size))
        tl.store(statistics + 2 * part, peak, live)
        tl.store(statistics + 2 * part + 1, total, live)


@triton.jit
def merge_chosen(
    out: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    T: tl.constexpr,
) -> None:
    token, head, slot, end = _tile(token_slots, positions, T)
    if slot < 0:
        return
    column, live = tl.arange(0, T.columns)[None, :], head < T.heads
    folded = nothing(T.rows, T.columns)
    for segment in range(tl.cdiv(end, T.segment)):
        part = (token * T.segments + segment) * T.heads + head
        peak = tl.load(statistics + 2 * part, live, 0.0)
        total = tl.load(statistics + 2 * part + 1, live, 1.0)
        inside = live[:, None] & (column < T.size)
        weighed = tl.load(sums + part[:, None] * T.size + column, inside, 0.0)
        folded = fold(folded, (peak, total, weighed))
    _finish(out, token, head, folded[1], folded[2], T)


@triton.jit
def _tile(
    token_slots: tl.tensor, positions: tl.tensor, T: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]":
    """This program's token and heads, the token's slot, and how many positions it has."""
    tiles = (T.heads + T.rows - 1) // T.rows
    token = (tl.program_id(0) // tiles).to(tl.int64)
    head = tl.program_id(0) % tiles * T.rows + tl.arange(0, T.rows)
    count = tl.minimum(tl.load(positions + token) + 1, T.count)
    return token, head, tl.load(token_slots + token), count


@triton.jit
def _finish(
    out: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    total: tl.tensor,
    weighed: tl.tensor,
    T: tl.constexpr,
) -> None:
    column, head = tl.arange(0, T.columns)[None, :], head[:, None]
    at, inside = out + (token * T.heads + head) * T.size + column, head < T.heads
    tl.store(at, weighed * (1.0 / total)[:, None], inside & (column < T.size))
