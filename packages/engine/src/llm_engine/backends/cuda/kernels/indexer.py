"""The indexer of sparse attention: stores its keys, scores them, and chooses the best positions.

Its part of a block is [block_size, key_size]. A score is kept as an int32 of the same order.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from llm_engine.backends.cuda.kernels.entries import load_entries, narrow, store_entries

_DIGITS = tl.constexpr(256)


@dataclass(frozen=True)
class IndexerTiling:
    """The constants of an indexer's kernels."""

    count: int  # of the positions that it chooses
    heads: int
    size: int
    rows: int  # these two, up to a power of two
    columns: int
    turned: int  # the elements of a head that are rotated
    is_interleaved: bool
    block: int
    block_stride: int
    keys: int  # that are scored in a turn
    stages: int
    converts_fp8: bool


@triton.jit
def store_index_keys(
    keys: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    table_stride: tl.tensor,
    STRIDE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(token_slots + token), tl.load(positions + token)
    if slot < 0:
        return
    column = tl.arange(0, T.columns)[None, :]
    key = _turned(keys + token * STRIDE, column < T.size, rotary + position * T.turned, T)
    block = tl.load(table + slot * table_stride + position // T.block).to(tl.int64)
    entry = cache + block * T.block_stride + position % T.block * T.size
    store_entries(entry + column, key, column < T.size)


@triton.jit(do_not_specialize=["first"])
def score_positions(
    scores: tl.tensor,  # a row for each token from `first` on
    queries: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    table_stride: tl.tensor,
    scores_stride: tl.tensor,
    first: tl.tensor,
    STRIDES: tl.constexpr,
    TYPE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """A token's programs take its tiles of keys in turn. Tiles lie at fixed positions."""
    row = tl.program_id(0).to(tl.int64)
    token, begin = first + row, tl.program_id(1) * T.keys
    slot, end = tl.load(token_slots + token), tl.load(positions + token) + 1
    if (slot < 0) | (end <= T.count) | (begin >= end):
        return
    head, column = tl.arange(0, T.rows)[:, None], tl.arange(0, T.columns)[None, :]
    own, inside = queries + token * STRIDES[0] + head * T.size, (head < T.heads) & (column < T.size)
    query = narrow(_turned(own, inside, rotary + (end - 1) * T.turned, T), TYPE)
    across = tl.arange(0, T.rows)[None, :]
    weight = tl.load(weights + token * STRIDES[1] + across, across < T.heads, 0.0)
    for base in tl.range(begin, end, tl.num_programs(1) * T.keys, num_stages=T.stages):
        key = base + tl.arange(0, T.keys)
        block = tl.load(table + slot * table_stride + key // T.block, key < end, 0).to(tl.int64)
        entry = cache + block * T.block_stride + key % T.block * T.size
        held = (key < end)[:, None] & (column < T.size)
        keys = load_entries(entry[:, None] + column, held, TYPE, T.converts_fp8)
        products = tl.dot(keys, tl.trans(query), input_precision="ieee")
        score = tl.sum(tl.where(products < 0, 0.0, products) * weight, 1)
        bits = tl.where(score == score, score, float("inf")).to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # so -0 equals 0
        tl.store(scores + row * scores_stride + key, ordered, key < end)


@triton.jit(do_not_specialize=["first"])
def select_positions(
    chosen: tl.tensor,
    scores: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    scores_stride: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes a token's positions that are above the least chosen score, and the first that tie."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    token = first + row
    slot, end = tl.load(token_slots + token), tl.load(positions + token) + 1
    if slot < 0:
        return
    chosen, scores = chosen + token * COUNT, scores + row * scores_stride
    if end <= COUNT:
        for base in range(0, COUNT, TILE):
            key = base + lane
            tl.store(chosen + key, tl.where(key < end, key, -1), key < COUNT)
    else:
        least, wanted_ties = _least_chosen(scores, end, COUNT, TILE)
        above, ties = end * 0, end * 0  # in earlier tiles
        for base in range(0, end, TILE):
            key = base + lane
            score = _scores(scores, key, end)
            # Both counts in one number, so that one scan gives both.
            marks = tl.where(score == least, 1 << 16, (score > least).to(tl.int32))
            marks = tl.where(key < end, marks, 0)
            so_far, total = tl.cumsum(marks, 0), tl.sum(marks, 0)
            tie = ties + (so_far >> 16)
            place = above + (so_far & 0xFFFF) + tl.minimum(tie, wanted_ties) - 1
            tl.store(chosen + place, key, (marks == 1) | ((marks > 1) & (tie <= wanted_ties)))
            above, ties = above + (total & 0xFFFF), ties + (total >> 16)


@triton.jit
def _least_chosen(
    scores: tl.tensor, end: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The least score that is chosen, and how many of that score are. It is found byte by byte."""
    least, wanted = end * 0 - _DIGITS // 2, end * 0 + COUNT
    for byte in range(4):
        counts = tl.zeros((_DIGITS,), tl.int32)
        for base in range(0, end, TILE):
            key = base + tl.arange(0, TILE)
            digit = (_scores(scores, key, end) >> 24 - 8 * byte) - least
            agrees = (key < end) & (digit >= 0) & (digit < _DIGITS)  # in the higher bytes
            counts += tl.histogram(digit & _DIGITS - 1, _DIGITS, agrees)
        higher = tl.sum(counts, 0) - tl.cumsum(counts, 0)
        least += tl.sum((higher >= wanted).to(tl.int32), 0)
        wanted -= tl.max(tl.where(higher < wanted, higher, 0), 0)
        least = tl.where(byte < 3, least * _DIGITS, least)
    return least, wanted


@triton.jit
def _scores(scores: tl.tensor, key: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Loads up to a multiple of 16, so that loads are wide. Beyond `end` there may be anything."""
    return tl.load(scores + key, key < tl.cdiv(end, 16) * 16, 0)


@triton.jit
def _turned(heads: tl.tensor, inside: tl.tensor, angles: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Loads heads in fp32, with their starts rotated in place."""
    column, half = tl.arange(0, T.columns)[None, :], T.turned // 2
    if T.is_interleaved:
        pair, is_first, other = column // 2, column % 2 == 0, column ^ 1
    else:
        pair, is_first, other = column % half, column < half, (column + half) % T.turned
    turns = column < T.turned
    own = tl.load(heads + column, inside, 0.0).to(tl.float32)
    partner = tl.load(heads + other, inside & turns, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + pair, turns, 1.0), tl.load(angles + half + pair, turns, 0.0)
    return own * cos + partner * tl.where(is_first, -sin, sin)
