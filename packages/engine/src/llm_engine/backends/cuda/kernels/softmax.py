"""Attention's inner loop: a tile of queries against a range of one sequence's paged keys.

A result so far is (peak, total, out): the highest score, the sum of the weights relative to it,
and the weighted sum of the values. A key that a query does not see changes none of their bits.

Keys are numbered as their shard of the cache keeps them, and queries by their true positions.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from llm_engine.backends.cuda.kernels.entries import load_entries

Partial = tuple[tl.tensor, tl.tensor, tl.tensor]
LOWEST = tl.constexpr(-1e30)  # the peak of no keys; finite, so that differences are never NaN
_LN_2 = tl.constexpr(math.log(2))


@dataclass(frozen=True)
class Tiling:
    """The constants of an attention kernel."""

    kv_heads: int
    group: int  # query heads that share a KV head; they are rows of one tile
    size: int
    columns: int  # `size`, up to a power of two
    block: int
    shard: int
    shards: int
    window: int  # 0 is none
    scale: float  # to scores in base 2
    rows: int  # queries in a tile
    keys: int  # keys in a turn of the loop
    segment: int  # keys in a segment, if that is fixed; else 0
    converts_fp8: bool
    warps: int
    stages: int


@triton.jit
def nothing(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> "Partial":
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def kept_before(position: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """How many of the earlier positions the shard keeps."""
    return (position + (T.shards - 1 - T.shard)) // T.shards


@triton.jit
def first_key(position: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return kept_before(tl.maximum(position - T.window + 1, 0), T) if T.window else position * 0


@triton.jit
def scan(
    queries: tl.tensor,  # [rows, columns]
    positions: tl.tensor,  # [rows]; -1 sees nothing
    cache: tl.tensor,  # this head's keys in block 0
    scales: tl.tensor,  # this head's in `LayerCache.scales`, or None
    table: tl.tensor,  # this sequence's blocks
    begin: tl.tensor,
    end: tl.tensor,
    T: tl.constexpr,
) -> "Partial":
    """The result for the keys from `begin` to `end`, taken in turns at absolute positions."""
    result = nothing(T.rows, T.columns)
    column = tl.arange(0, T.columns)[None, :]
    scale = tl.full((), T.scale, tl.float32)
    if scales is not None:
        scale *= tl.load(scales)
    for base in range(begin // T.keys * T.keys, end, T.keys):
        key = base + tl.arange(0, T.keys)
        held = (key >= begin) & (key < end)  # the rest of a block may hold anything
        block = tl.load(table + key // T.block, held, 0).to(tl.int64)
        entry = (block * (2 * T.kv_heads * T.block) + key % T.block) * T.size
        at, mask = cache + entry[:, None] + column, held[:, None] & (column < T.size)
        keys = load_entries(at, mask, queries.dtype, T.converts_fp8)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        key_positions = (key * T.shards + T.shard)[None, :]
        seen = key_positions <= positions[:, None]
        if T.window:
            seen &= key_positions > positions[:, None] - T.window
        values = load_entries(at + T.kv_heads * T.block * T.size, mask, keys.dtype, T.converts_fp8)
        result = weigh(result, scores, seen, values, scale)
    if scales is not None:
        peak, total, out = result
        result = peak, total, out * tl.load(scales + T.kv_heads)
    return result  # type: ignore[no-any-return]  # Triton cannot compile an annotation


@triton.jit
def weigh(
    so_far: "Partial", scores: tl.tensor, seen: tl.tensor, values: tl.tensor, scale: tl.tensor
) -> "Partial":
    """Returns the result so far, with one more turn of keys."""
    peak, total, out = so_far
    scores = tl.where(seen, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    kept = tl.exp2(peak - new_peak)
    out = tl.dot(weights.to(values.dtype), values, out * kept[:, None], "ieee")
    return new_peak, total * kept + tl.sum(weights, 1), out


@triton.jit
def fold(so_far: "Partial", part: "Partial") -> "Partial":
    peak, total, out = so_far
    part_peak, part_total, part_out = part
    new_peak = tl.maximum(peak, part_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(part_peak - new_peak)
    return new_peak, total * old + part_total * new, out * old[:, None] + part_out * new[:, None]


@triton.jit
def finish(result: "Partial") -> tl.tensor:
    _, total, out = result
    return out * (1 / tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def log_sum(result: "Partial") -> tl.tensor:
    """Returns log sum exp(score), in base e. With no keys it is near `LOWEST`."""
    peak, total, _ = result
    return (peak + tl.log2(tl.where(total == 0, 1.0, total))) * _LN_2


@triton.jit
def attend(
    queries: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    T: tl.constexpr,
) -> "Partial":
    """Attends over a context. With fixed segments, the bits are those of a split one, merged."""
    if T.segment:
        result = nothing(T.rows, T.columns)
        for base in range(begin // T.segment * T.segment, end, T.segment):
            low, high = tl.maximum(begin, base), tl.minimum(end, base + T.segment)
            result = fold(result, scan(queries, positions, cache, scales, table, low, high, T))
    else:
        result = scan(queries, positions, cache, scales, table, begin, end, T)
    return result  # type: ignore[no-any-return]
