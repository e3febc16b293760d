"""Paged attention over a flat list of tokens, with prefill and decode mixed.

One kernel takes the sequences that have a single token in the step, and another those that have
more. When the former are too few to fill the device, each context is split among several programs,
and a third kernel merges their results.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.entries import converts_fp8
from llm_engine.backends.cuda.kernels.softmax import (
    LOWEST,
    Partial,
    Tiling,
    attend,
    finish,
    first_key,
    fold,
    kept_before,
    log_sum,
    nothing,
    scan,
)

SEGMENT = 256  # keys, in batch-invariant mode
_MOST_SPLITS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 3
_MERGED_HEADS = tl.constexpr(4)
_MERGED_AT_ONCE = tl.constexpr(8)  # segments, so that their loads overlap


class PagedAttention:
    """The launches for layers of one shape."""

    def __init__(
        self,
        cache: LayerCache,
        query_dtype: torch.dtype,
        chip: DeviceProperties,
        invariant: bool,
        allocate: Callable[..., Tensor],
    ) -> None:
        shape = cache.shape
        self._heads = shape.heads
        self._single = _tiling(cache, query_dtype.itemsize, chip, invariant, prefill=False)
        self._spans = _tiling(cache, query_dtype.itemsize, chip, invariant, prefill=True)
        self._sequences_to_fill = (
            _PROGRAMS_PER_MULTIPROCESSOR * chip.multiprocessors // shape.kv_heads
        )
        longest = cache.block_table.shape[1] * cache.block_size
        segments = triton.cdiv(longest, SEGMENT) if invariant else _MOST_SPLITS
        parts = max(1, self._sequences_to_fill // 2), segments, shape.heads
        self._parts = allocate(*parts, shape.head_size, dtype=torch.float32)
        self._statistics = allocate(*parts, 2, dtype=torch.float32)

    def __call__(
        self,
        out: Tensor,
        log_sums: Tensor | None,
        queries: Tensor,
        batch: Batch,
        cache: LayerCache,
        tokens: int,
        sequences: int,
    ) -> None:
        tiling, segments = self._single, self._parts.shape[1]
        table, table_stride = cache.block_table, cache.block_table.stride(0)
        common = (
            *(out, log_sums, queries, cache.blocks, cache.scales, table),
            *(batch.positions, batch.token_slots),
        )
        splits = min(self._sequences_to_fill // sequences, segments, _MOST_SPLITS)
        scratch = (self._parts, self._statistics) if splits > 1 else (None, None)
        _attend_single[(sequences * tiling.kv_heads, max(splits, 1))](
            *common, batch.starts, *scratch, table_stride, segments, tiling, **_options(tiling)
        )
        if splits > 1:
            _merge[(sequences, triton.cdiv(self._heads, _MERGED_HEADS.value))](
                out,
                log_sums,
                batch.positions,
                batch.starts,
                *scratch,
                segments,
                splits,
                tiling,
                **EXACT,
            )
        if tokens > sequences:
            tiling = self._spans
            tiles = triton.cdiv(tokens, tiling.rows // tiling.group)
            _attend_spans[(tiles * tiling.kv_heads,)](
                *common, batch.key_counts, table_stride, tokens, tiling, **_options(tiling)
            )


def _tiling(
    cache: LayerCache, item_size: int, chip: DeviceProperties, invariant: bool, prefill: bool
) -> Tiling:
    """Chooses the tile. `item_size` is that of the queries, to which 8-bit KV is widened."""
    shape = cache.shape
    group, columns = shape.heads // shape.kv_heads, max(triton.next_power_of_2(shape.head_size), 16)
    row_bytes = columns * item_size
    keys = min(max(2**14 // row_bytes, 16), 64)
    if item_size == 4:  # no tensor cores
        rows, keys = 16, 16
    elif invariant:  # one tile for both, since its shape decides the order of a row's sums
        rows, keys = 64, min(keys, 32)
    else:
        rows = (128 if row_bytes <= 256 else 64) if prefill else 16
    fewest_rows = triton.next_power_of_2(group)
    rows = max(rows, fewest_rows)
    warps = max(4, rows // 16)
    # From 64 rows, the product with the values is a wgmma from registers. That needs four warps.
    if chip.miscompiles_wgmma and item_size == 2 and rows >= 64:
        rows, keys, warps = max(32, fewest_rows), min(keys, 16 if invariant else 32), 2
    return Tiling(
        kv_heads=shape.kv_heads,
        group=group,
        size=shape.head_size,
        columns=columns,
        block=cache.block_size,
        shard=shape.shard,
        shards=shape.shards,
        window=shape.window or 0,
        scale=shape.scale * math.log2(math.e),
        rows=rows,
        keys=keys,
        segment=SEGMENT if invariant else 0,
        converts_fp8=converts_fp8(chip),
        warps=warps,
        stages=3 if (rows + 6 * keys) * row_bytes <= chip.shared_memory else 2,
    )


def _options(tiling: Tiling) -> dict[str, Any]:
    return {"num_warps": tiling.warps, "num_stages": tiling.stages, **EXACT}


@triton.jit
def _places(tensor: tl.tensor, token: tl.tensor, heads: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """[rows, columns]: pointers to these heads, which are counted from the token's first."""
    tensor += token.to(tl.int64) * (T.kv_heads * T.group * T.size)
    return tensor + (heads[:, None] * T.size + tl.arange(0, T.columns)[None, :])


@triton.jit
def _inside(rows: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return rows[:, None] & (tl.arange(0, T.columns) < T.size)[None, :]


@triton.jit
def _store(
    out: tl.tensor,
    log_sums: tl.tensor,  # [tokens, heads], or None
    result: "Partial",
    token: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    T: tl.constexpr,
) -> None:
    tl.store(_places(out, token, heads, T), finish(result), _inside(live, T))
    if log_sums is not None:
        tl.store(log_sums + token * (T.kv_heads * T.group) + heads, log_sum(result), live)


@triton.jit
def _segments(
    position: tl.tensor, splits: tl.tensor, T: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """How a query's context is cut: where the first segment starts, their length and number."""
    end = kept_before(position + 1, T)
    if T.segment:
        origin, length = first_key(position, T) // T.segment * T.segment, T.segment
    else:
        origin = first_key(position, T) // T.keys * T.keys
        length = tl.cdiv(end - origin, splits * T.keys) * T.keys
        if T.shards > 1:  # there may be no key
            length = tl.maximum(length, T.keys)
    return origin, length, tl.cdiv(end - origin, length)


@triton.jit
def _attend_single(
    out: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    starts: tl.tensor,
    parts: tl.tensor,  # [sequences, segments, heads, size], or None if contexts are not split
    statistics: tl.tensor,  # [sequences, segments, heads, peak or total]
    table_stride: tl.tensor,
    segments: tl.tensor,
    T: tl.constexpr,
) -> None:
    sequence, kv_head = tl.program_id(0) // T.kv_heads, tl.program_id(0) % T.kv_heads
    token = tl.load(starts + sequence)
    if tl.load(starts + sequence + 1) != token + 1:
        return
    position = tl.load(positions + token)
    table += tl.load(token_slots + token) * table_stride
    cache += kv_head * T.block * T.size
    if scales is not None:
        scales += kv_head
    live, head = tl.arange(0, T.rows) < T.group, kv_head * T.group + tl.arange(0, T.rows)
    inside, sees = _inside(live, T), tl.where(live, position, -1)
    tile = tl.load(_places(queries, token, head, T), inside, 0.0)
    begin, end = first_key(position, T), kept_before(position + 1, T)
    if parts is None:
        result = attend(tile, sees, cache, scales, table, begin, end, T)
        _store(out, log_sums, result, token, head, live, T)
    else:
        origin, length, count = _segments(position, tl.num_programs(1), T)
        for i in range(tl.program_id(1), count, tl.num_programs(1)):
            base = origin + i * length
            low, high = tl.maximum(begin, base), tl.minimum(end, base + length)
            peak, total, part = scan(tile, sees, cache, scales, table, low, high, T)
            index = sequence * segments + i
            tl.store(_places(parts, index, head, T), part, inside)
            pair = statistics + (index * (T.kv_heads * T.group) + head) * 2
            tl.store(pair, peak, live)
            tl.store(pair + 1, total, live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    parts: tl.tensor,
    statistics: tl.tensor,
    segments: tl.tensor,
    splits: tl.tensor,
    T: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    token = tl.load(starts + sequence)
    if tl.load(starts + sequence + 1) != token + 1:
        return
    head = tl.program_id(1) * _MERGED_HEADS + tl.arange(0, _MERGED_HEADS)
    live = head < T.kv_heads * T.group
    _, _, count = _segments(tl.load(positions + token), splits, T)
    result = nothing(_MERGED_HEADS, T.columns)
    for base in range(0, count, _MERGED_AT_ONCE):
        for i in tl.static_range(_MERGED_AT_ONCE):
            index, exists = sequence * segments + base + i, live & (base + i < count)
            pair = statistics + (index * (T.kv_heads * T.group) + head) * 2
            peak, total = tl.load(pair, exists, LOWEST), tl.load(pair + 1, exists, 0.0)
            part = tl.load(_places(parts, index, head, T), _inside(exists, T), 0.0)
            result = fold(result, (peak, total, part))
    _store(out, log_sums, result, token, head, live, T)


@triton.jit(do_not_specialize=["tokens"])
def _attend_spans(
    out: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    token_slots: tl.tensor,
    key_counts: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A tile is consecutive tokens of the flat list. It takes their sequences one at a time."""
    # From the back, since later tokens have more keys and should not be left to the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    span: tl.constexpr = T.rows // T.group
    kv_head, first = program % T.kv_heads, program // T.kv_heads * span
    cache += kv_head * T.block * T.size
    if scales is not None:
        scales += kv_head
    token = first + tl.arange(0, T.rows)
    live = token < tl.minimum(first + span, tokens)
    slots = tl.load(token_slots + token, live, -1)
    before = tl.load(token_slots + token - 1, live & (token > 0), -1)
    after = tl.load(token_slots + token + 1, live & (token + 1 < tokens), -1)
    shared = (slots >= 0) & ((slots == before) | (slots == after))

    start = tl.min(tl.where(shared, token, tokens))
    while start < tokens:
        slot, position = tl.load(token_slots + start), tl.load(positions + start)
        # A sequence's drafts look like a span too, and its own token may lie earlier in the tile.
        count, row = tl.sum(((slots == slot) & (token >= start)).to(tl.int32)), tl.arange(0, T.rows)
        own = row < count * T.group
        head = (row // T.group * T.kv_heads + kv_head) * T.group + row % T.group
        tile = tl.load(_places(queries, start, head, T), _inside(own, T), 0.0)
        sees = tl.where(own, position + row // T.group, -1)
        begin, end = first_key(position, T), position + count
        if key_counts is not None:
            end = tl.load(key_counts + slot)
            sees = tl.where(own, end - 1, -1)
        end = kept_before(end, T)
        result = attend(tile, sees, cache, scales, table + slot * table_stride, begin, end, T)
        _store(out, log_sums, result, start, head, own, T)
        start = tl.min(tl.where(shared & (token >= start + count), token, tokens))
