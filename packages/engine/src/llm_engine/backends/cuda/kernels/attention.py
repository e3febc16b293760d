"""Paged and latent attention over a work list, with prefill, decode and drafts mixed.

A program takes one item for one KV head. If the item is a piece of a split tile, it stores each
segment's result as a part, and a second kernel folds those.
"""

import triton
import triton.language as tl

from llm_engine.backends.cuda.kernels.overlap import wait_for_inputs
from llm_engine.backends.cuda.kernels.segments import segment_of, segment_start
from llm_engine.backends.cuda.kernels.softmax import (
    LOWEST,
    Partial,
    finish,
    fold,
    log_sum,
    nothing,
    scan,
    with_sinks,
)
from llm_engine.backends.cuda.kernels.work_list import (
    Item,
    batch_row,
    keys_of_tile,
    last_seen,
    load_item,
)

# The parts' weighted values [parts, heads, size], and their peaks and totals [parts, heads, 2].
Parts = tuple[tl.tensor, tl.tensor]
# `out`, `log_sums`, `scales` and `sinks`, as `attend` takes them.
Results = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]
# Of each row: its token within the span, its head, and whether it exists.
Rows = tuple[tl.tensor, tl.tensor, tl.tensor]

_FOLDED_ROWS = tl.constexpr(16)
_MERGED_AT_ONCE = tl.constexpr(8)  # segments, so that their loads overlap


@triton.jit
def attend(
    out: tl.tensor,
    log_sums: tl.tensor,  # [tokens, heads], or None
    scales: tl.tensor,  # `LayerCache.scales`
    sinks: tl.tensor,  # [heads], or None
    ahead: tl.tensor,  # `Batch.last_seen`, or None
    items: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    bias: tl.tensor,  # `LayerCache.position_bias`, or None
    room: tl.tensor,  # the rows of the parts; after them, each program may have two tiles
    T: tl.constexpr,
    REACH: tl.constexpr,  # of the bias
) -> None:
    wait_for_inputs(ADMITS_NEXT=False)
    results, parts = (out, log_sums, scales, sinks), (sums, statistics)
    tasks = tl.load(items) * T.kv_heads
    for task in tl.range(tl.program_id(0), tasks, tl.num_programs(0), disable_licm=True):
        number, kv_head = task // T.kv_heads, task % T.kv_heads
        item = load_item(items, number)
        token, head, live = _rows(item, kv_head, item.first_row + tl.arange(0, T.rows), T)
        at = queries + _place(batch_row(item.span, token), head, T) * (T.size + T.rest)
        tile = _load_rows(at, live, T.size, T.columns)
        rests = _load_rows(at + T.size, live, T.rest, T.rest_columns) if T.rest else tile
        positions, lasts = item.span.position + token, last_seen(item.span, token, ahead, T)
        centres = None if bias is None else bias + head * (2 * REACH + 1) + REACH
        scale = tl.full((), T.scale, tl.float32)
        if scales is not None:
            scale *= tl.load(scales + kv_head)
        own_cache, blocks = (
            cache + kv_head * T.block * T.pitch,
            table + item.span.slot * table_stride,
        )

        first, last = segment_of(item.low, T), segment_of(tl.maximum(item.high - 1, item.low), T)
        # A whole tile is one scan if it can be. With no keys, it still gets its zeros.
        scans = tl.where((item.pieces == 1) & (not T.folds_in_memory), 1, last - first + 1)
        scans = tl.where((item.pieces > 1) & (item.low >= item.high), 0, scans)
        for i in tl.range(0, scans, disable_licm=True):
            low = tl.maximum(segment_start(first + i, T), item.low)
            high = tl.where(i + 1 < scans, segment_start(first + i + 1, T), item.high)
            result = scan(
                tile,
                rests,
                positions,
                lasts,
                own_cache,
                scale,
                centres,
                blocks,
                low,
                high,
                T,
                REACH,
            )
            # Anew, or the compiler would keep the addresses of the stores in registers all along.
            _keep(results, parts, load_item(items, number), kv_head, low, high, room, result, T)


@triton.jit
def _keep(
    results: "Results",
    parts: "Parts",
    item: "Item",
    kv_head: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    room: tl.tensor,
    result: "Partial",
    T: tl.constexpr,
) -> None:
    """Stores what a scan gave: as a part, as the tile's output, or folded into the earlier ones."""
    if T.folds_in_memory:
        earlier = room + tl.program_id(0) * (2 * T.rows)
        count = tl.minimum(item.span.tokens * T.group - item.first_row, T.rows)
        every = tl.arange(0, T.rows)
        _store_part(
            parts, earlier + T.rows, every, every // _FOLDED_ROWS * _FOLDED_ROWS < count, result, T
        )
        tl.debug_barrier()  # threads load what others have stored
        for first in range(0, count, _FOLDED_ROWS):
            row = first + tl.arange(0, _FOLDED_ROWS)
            follows = (row < count) & (item.pieces == 1) & (low > item.low)
            both = fold(
                _load_part(parts, earlier + row, follows, T),
                _load_part(parts, earlier + T.rows + row, row < count, T),
            )
            tl.debug_barrier()
            if (item.pieces == 1) & (high < item.high):
                _store_part(parts, earlier, row, row < count, both, T)
            else:
                _deliver(results, parts, item, kv_head, low, row, both, T)
        tl.debug_barrier()
    else:
        _deliver(results, parts, item, kv_head, low, tl.arange(0, T.rows), result, T)


@triton.jit
def _deliver(
    results: "Results",
    parts: "Parts",
    item: "Item",
    kv_head: tl.tensor,
    low: tl.tensor,
    row: tl.tensor,  # within the tile
    result: "Partial",
    T: tl.constexpr,
) -> None:
    rows = _rows(item, kv_head, item.first_row + row, T)
    if item.pieces > 1:
        token, head, live = rows
        first = _place(item.parts + segment_of(low, T) * item.span.tokens, 0, T)
        _store_part(parts, first, token * (T.kv_heads * T.group) + head, live, result, T)
    else:
        _store(results, item, kv_head, rows, result, T)


@triton.jit
def merge(
    out: tl.tensor,
    log_sums: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    ahead: tl.tensor,
    items: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tensor,
    T: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The pieces of a tile share its rows among them."""
    wait_for_inputs()
    number, kv_head = tl.program_id(0) // T.kv_heads, tl.program_id(0) % T.kv_heads
    item = load_item(items, number)
    if number >= tl.load(items + 1):
        return
    begin, end = keys_of_tile(item.span, item.first_row, ahead, T)
    first, last = segment_of(begin, T), tl.where(end > begin, segment_of(end - 1, T), -1)
    end_row = tl.minimum(item.first_row + T.rows, item.span.tokens * T.group)
    for row in range(item.first_row + item.piece * ROWS, end_row, item.pieces * ROWS):
        rows = _rows(item, kv_head, row + tl.arange(0, ROWS), T)
        token, head, live = rows
        result = nothing(ROWS, T.columns)
        for base in range(first, last + 1, _MERGED_AT_ONCE):
            for i in tl.static_range(_MERGED_AT_ONCE):
                part, exists = item.parts + (base + i) * item.span.tokens + token, base + i <= last
                loaded = _load_part((sums, statistics), _place(part, head, T), live & exists, T)
                result = fold(result, loaded)
        _store((out, log_sums, scales, sinks), item, kv_head, rows, result, T)


@triton.jit
def _rows(item: "Item", kv_head: tl.tensor, row: tl.tensor, T: tl.constexpr) -> "Rows":
    token = row // T.group
    return token, kv_head * T.group + row % T.group, token < item.span.tokens


@triton.jit
def _place(token: tl.tensor, head: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return token.to(tl.int64) * (T.kv_heads * T.group) + head


@triton.jit
def _load_rows(
    at: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(at[:, None] + column, live[:, None] & (column < SIZE), 0.0)


@triton.jit
def _store_rows(
    base: tl.tensor, place: tl.tensor, live: tl.tensor, values: tl.tensor, T: tl.constexpr
) -> None:
    column = tl.arange(0, T.columns)[None, :]
    tl.store((base + place * T.size)[:, None] + column, values, live[:, None] & (column < T.size))


@triton.jit
def _load_part(parts: "Parts", place: tl.tensor, live: tl.tensor, T: tl.constexpr) -> "Partial":
    sums, statistics = parts
    peak = tl.load(statistics + 2 * place, live, LOWEST)
    total = tl.load(statistics + 2 * place + 1, live, 0.0)
    return peak, total, _load_rows(sums + place * T.size, live, T.size, T.columns)


@triton.jit
def _store_part(
    parts: "Parts",
    first: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    result: "Partial",
    T: tl.constexpr,
) -> None:
    sums, statistics = parts
    peak, total, values = result
    tl.store(statistics + 2 * (first + place), peak, live)
    tl.store(statistics + 2 * (first + place) + 1, total, live)
    _store_rows(sums + first.to(tl.int64) * T.size, place, live, values, T)


@triton.jit
def _store(
    results: "Results",
    item: "Item",
    kv_head: tl.tensor,
    rows: "Rows",
    result: "Partial",
    T: tl.constexpr,
) -> None:
    out, log_sums, scales, sinks = results
    token, head, live = rows
    if sinks is not None:
        result = with_sinks(result, tl.load(sinks + head))
    place = _place(batch_row(item.span, token), head, T)
    scale = 1.0 if scales is None else tl.load(scales + T.kv_heads + kv_head)
    _store_rows(out, place, live, finish(result, scale), T)
    if log_sums is not None:
        tl.store(log_sums + place, log_sum(result), live)
