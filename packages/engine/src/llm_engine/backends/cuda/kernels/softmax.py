"""Attention's inner loop: a tile of queries against a range of one sequence's paged keys.

A result so far is (peak, total, out): the highest score, the sum of the weights relative to it,
and the weighted sum of the values. A key that a query does not see changes none of their bits.
"""

import math

import triton
import triton.language as tl

from llm_engine.backends.cuda.kernels.entries import load_entries
from llm_engine.backends.cuda.kernels.segments import before_window, boundary_from
from llm_engine.backends.cuda.kernels.soft_cap import soft_capped

Partial = tuple[tl.tensor, tl.tensor, tl.tensor]
LOWEST = tl.constexpr(-1e30)  # the peak of no keys; finite, so that differences are never NaN
_RUN = tl.constexpr(16)  # keys that are always in one block
_LN_2, _LOG2_E = tl.constexpr(math.log(2)), tl.constexpr(math.log2(math.e))


@triton.jit
def nothing(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> "Partial":
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def scan(
    queries: tl.tensor,  # [rows, columns]
    rests: tl.tensor,  # [rows, rest columns], if keys are wider than values
    positions: tl.tensor,  # [rows]: by which their windows and biases go
    lasts: tl.tensor,  # [rows]: the last position that each sees
    cache: tl.tensor,  # this head's keys in block 0
    scale: tl.tensor,
    centres: tl.tensor,  # [rows]: the middle of each one's row of the position bias; or None
    table: tl.tensor,  # this sequence's blocks
    begin: tl.tensor,
    end: tl.tensor,
    T: tl.constexpr,
    REACH: tl.constexpr,  # of that bias
) -> "Partial":
    """The result for the keys from `begin` to `end`, taken in turns at absolute positions.

    It folds their segments within its one loop, so that the loads never pause. If it
    `folds_in_memory`, they must all be in one segment.
    """
    result, folded = nothing(T.rows, T.columns), nothing(T.rows, T.columns)
    first, boundary = begin // T.keys * T.keys, boundary_from(begin + 1, T)
    lowest = tl.min(lasts)
    upcoming = _runs(table, first, begin, end, T)
    # With at least one turn, no copy of the sums joins the way out, where a wgmma is in flight.
    # And what the compiler would hoist out of a wide head's loop does not fit in registers.
    stop = tl.maximum(end, first + 1)
    tl.assume(stop > first)
    for base in tl.range(first, stop, T.keys, disable_licm=T.columns > 128):
        key = base + tl.arange(0, T.keys)
        held = (key >= begin) & (key < end)  # the rest of a block may hold anything
        entry = _entries(cache, upcoming, base, T)
        upcoming = _runs(table, base + T.keys, begin, end, T)  # early, so that no load waits for it
        keys = _load(entry, held, queries, T.size, T)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if T.rest:
            ends = _load(entry + T.size, held, rests, T.rest, T)
            if T.values_at and T.columns <= 128:  # no tile of these `shares_rows`
                scores = tl.dot(rests, tl.trans(ends), scores, "ieee")
            else:
                scores = tl.fma(tl.dot(rests, tl.trans(ends), None, "ieee"), 1.0, scores)
        values = _load(entry + T.values_at, held, queries, T.size, T) if T.values_at else keys
        if T.soft_cap > 0:
            scores = soft_capped(scores * scale, T.soft_cap)
        if REACH:
            offsets = (key * T.shards + T.shard)[None, :] - positions[:, None]
            bias = tl.load(centres[:, None] + tl.minimum(tl.maximum(offsets, -REACH), REACH))
            scores = tl.fma(scores, 1.0 if T.soft_cap > 0 else scale, bias * _LOG2_E)
        # Where one product feeds another with no branch or fma between, Triton gives each warp
        # whole rows of it. Warps that share rows would then all compute the same scores.
        if T.shares_rows:
            if ((base + T.keys) * T.shards > lowest) | (T.window > 0):
                scores = _hide(scores, key, positions, lasts, T)
        else:
            scores = _hide(scores, key, positions, lasts, T)
        # Here no wgmma is in flight. After the next one, ptxas would make them all wait.
        if not T.folds_in_memory:  # noqa: SIM102  # Triton decides this one as it compiles
            if base == boundary:
                folded, result = fold(folded, result), nothing(T.rows, T.columns)
                boundary = boundary_from(boundary + 1, T)
        result = weigh(result, scores, values, 1.0 if T.soft_cap > 0 or REACH else scale)
    return result if T.folds_in_memory else fold(folded, result)  # type: ignore[no-any-return]


@triton.jit
def _runs(
    table: tl.tensor, base: tl.tensor, begin: tl.tensor, end: tl.tensor, T: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """The block of each run of a turn's keys."""
    blocks = ()  # type: tuple[tl.tensor, ...]  # Triton cannot compile an annotation
    for i in tl.static_range(T.keys // _RUN):
        key = base + i * _RUN
        blocks += (tl.load(table + key // T.block, (key + _RUN > begin) & (key < end), 0),)
    return blocks


@triton.jit
def _entries(
    cache: tl.tensor, blocks: "tuple[tl.tensor, ...]", base: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    """[keys]: pointers to a turn's keys. A thread's choice among the runs compiles away."""
    key, offsets = tl.arange(0, T.keys), tl.full((T.keys,), 0, tl.int64)
    for i in tl.static_range(T.keys // _RUN):
        first = blocks[i].to(tl.int64) * (T.block * T.planes)
        first += (base // _RUN + i) % (T.block // _RUN) * _RUN
        offsets = tl.where(key // _RUN == i, first, offsets)
    return cache + offsets * T.pitch + key % _RUN * T.pitch


@triton.jit
def _hide(
    scores: tl.tensor, key: tl.tensor, positions: tl.tensor, lasts: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    key_positions = (key * T.shards + T.shard)[None, :]
    seen = key_positions <= lasts[:, None]
    if T.window:
        seen &= key_positions > before_window(positions[:, None], T)
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _load(
    entries: tl.tensor, held: tl.tensor, like: tl.tensor, SIZE: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, like.shape[1])[None, :]
    at, mask = entries[:, None] + column, held[:, None] & (column < SIZE)
    return load_entries(at, mask, like.dtype, T.converts_fp8)


@triton.jit
def weigh(so_far: "Partial", scores: tl.tensor, values: tl.tensor, scale: tl.tensor) -> "Partial":
    """Returns the result so far, with one more turn of keys."""
    peak, total, out = so_far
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
    out = tl.fma(out, old[:, None], part_out * new[:, None])
    return new_peak, total * old + part_total * new, out


@triton.jit
def with_sinks(result: "Partial", sinks: tl.tensor) -> "Partial":
    """Folds in one more key for each row, with this score in base e and a value of zeros."""
    peak, total, out = result
    own = sinks * _LOG2_E
    new_peak = tl.maximum(peak, own)
    old = tl.exp2(peak - new_peak)
    return new_peak, total * old + tl.exp2(own - new_peak), out * old[:, None]


@triton.jit
def finish(result: "Partial", scale: tl.tensor) -> tl.tensor:
    _, total, out = result
    return out * (scale / tl.where(total == 0, 1.0, total))[:, None]


@triton.jit
def log_sum(result: "Partial") -> tl.tensor:
    """Returns log sum exp(score), in base e. With no keys it is near `LOWEST`."""
    peak, total, _ = result
    return (peak + tl.log2(tl.where(total == 0, 1.0, total))) * _LN_2
