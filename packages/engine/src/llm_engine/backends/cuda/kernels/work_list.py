"""Lists attention's work on the device, once for all the layers of a step.

An item is a tile of one sequence's queries, with some of their keys. A tile whose context is long
beside the step's whole work is split into pieces, so that no program holds up the others. The host
knows no length, so one graph serves every step of its size.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.segments import (
    Tiling,
    boundary_from,
    first_key,
    kept_before,
    last_in_window,
    segment_of,
)


class Span(NamedTuple):
    """A sequence's tokens in the step. Its drafts follow its own, but lie later in the batch."""

    slot: tl.tensor
    position: tl.tensor  # of the first
    key_count: tl.tensor  # if its tokens attend both ways; else 0
    tokens: tl.tensor  # 0 for a spare entry, and for that of a draft
    own: tl.tensor
    start: tl.tensor  # the batch's row of the first
    drafts_start: tl.tensor


class Item(NamedTuple):
    """A program's work. The rows of a span are its tokens, times the heads of one group."""

    span: Span
    first_row: tl.tensor
    low: tl.tensor  # of its keys
    high: tl.tensor
    piece: tl.tensor
    pieces: tl.tensor  # of its tile
    parts: tl.tensor  # if there are several, token i of segment s has part + s * tokens + i


class Share(NamedTuple):
    """The spans that one tile takes, and how they are split."""

    is_narrow: int
    narrow_rows: int  # the narrow tile takes decode, and spans of up to so many rows
    lanes: int  # the work is divided into at most so many pieces
    fewest_keys: int  # in a piece
    parts: int  # that there is room for


_SPAN, _ITEM = tl.constexpr(8), tl.constexpr(16)  # int32 in a record
_LANES = tl.constexpr(512)


def find_spans(allocate: Callable[..., Tensor], batch: Batch) -> Tensor:
    entries = len(batch.slots)
    spans = allocate(entries, _SPAN.value, dtype=torch.int32)
    _find_spans[(entries,)](
        spans, batch.slots, batch.starts, batch.positions, batch.key_counts, **EXACT
    )
    return spans


def list_work(
    allocate: Callable[..., Tensor],
    spans: Tensor,
    ahead: Tensor | None,
    most: int,
    share: Share,
    tiling: Tiling,
) -> Tensor:
    """Returns room for `most` items, after their number. The pieces of split tiles come first."""
    items = allocate(1 + most, _ITEM.value, dtype=torch.int32)
    _list_work[(len(spans),)](items, spans, ahead, *share, tiling, **EXACT)
    return items


@triton.jit
def load_item(items: tl.tensor, number: tl.tensor) -> "Item":
    at = items + (1 + number) * _ITEM
    return Item(
        _load_span(at, number >= 0),
        tl.load(at + 8),
        tl.load(at + 9),
        tl.load(at + 10),
        tl.load(at + 11),
        tl.load(at + 12),
        tl.load(at + 13),
    )


@triton.jit
def batch_row(span: "Span", token: tl.tensor) -> tl.tensor:
    return token + tl.where(token < span.own, span.start, span.drafts_start - span.own)


@triton.jit
def last_seen(span: "Span", token: tl.tensor, ahead: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The last position that a token of the span sees. `ahead` is `Batch.last_seen`, or None."""
    position, last = span.position + token, span.key_count - 1
    if T.window:
        last = tl.minimum(last, last_in_window(position, T))
    last = tl.where(span.key_count > 0, last, position)
    if ahead is not None:
        is_own = (token >= 0) & (token < span.own)
        last = tl.maximum(last, tl.load(ahead + span.start + token, is_own, 0))
    return last


@triton.jit
def keys_of_tile(
    span: "Span", first_row: tl.tensor, ahead: tl.tensor, T: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    last = tl.minimum((first_row + T.rows - 1) // T.group, span.tokens - 1)
    begin, end = _keys(span, first_row // T.group, last, ahead, T)
    return begin, end


@triton.jit
def _keys(
    span: "Span", first: tl.tensor, last: tl.tensor, ahead: tl.tensor, T: tl.constexpr
) -> "tuple[tl.tensor, tl.tensor]":
    """The range of keys that the tokens from `first` to `last` see."""
    return first_key(span.position + first, T), kept_before(last_seen(span, last, ahead, T) + 1, T)


@triton.jit
def _load_span(at: tl.tensor, mask: tl.tensor) -> "Span":
    return Span(
        tl.load(at, mask, 0),
        tl.load(at + 1, mask, 0),
        tl.load(at + 2, mask, 0),
        tl.load(at + 3, mask, 0),
        tl.load(at + 4, mask, 0),
        tl.load(at + 5, mask, 0),
        tl.load(at + 6, mask, 0),
    )


@triton.jit
def _store_all(at: tl.tensor, fields: "tuple[tl.tensor, ...]", mask: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(at + i, fields[i], mask)


@triton.jit
def _find_spans(
    spans: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    key_counts: tl.tensor,
) -> None:
    entry, entries = tl.program_id(0), tl.num_programs(0)
    slot, start = tl.load(slots + entry), tl.load(starts + entry)
    own = tl.load(starts + entry + 1) - start
    first, drafts, drafts_start = entry, entry * 0, entry * 0 + 2**30
    for base in range(0, entries, _LANES):
        other = base + tl.arange(0, _LANES)
        at = tl.load(starts + other, other < entries, 0)
        count = tl.load(starts + other + 1, other < entries, 0) - at
        is_same = (tl.load(slots + other, other < entries, -1) == slot) & (count > 0)
        first = tl.minimum(first, tl.min(tl.where(is_same, other, entries)))
        drafts += tl.sum(tl.where(is_same & (other > entry), count, 0))
        drafts_start = tl.minimum(
            drafts_start, tl.min(tl.where(is_same & (other > entry), at, 2**30))
        )
    is_live, key_count = (own > 0) & (first == entry), entry * 0
    if key_counts is not None:
        key_count = tl.load(key_counts + slot, is_live, 0)
    position, tokens = tl.load(positions + start, is_live, 0), tl.where(is_live, own + drafts, 0)
    span = Span(slot, position, key_count, tokens, own, start, drafts_start)
    _store_all(spans + entry * _SPAN, span, entry >= 0)


@triton.jit
def _sizes(
    spans: tl.tensor,
    entry: tl.tensor,
    is_narrow: tl.tensor,
    narrow_rows: tl.tensor,
    T: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor, tl.tensor]":
    """The spans' tiles, the most keys of one, and the parts that they need if they are split."""
    span = _load_span(spans + entry * _SPAN, entry < tl.num_programs(0))
    rows = span.tokens * T.group
    is_taken = ((span.own == 1) | (rows <= narrow_rows)) == (is_narrow != 0)
    begin, end = _keys(span, 0, span.tokens - 1, None, T)  # the last token never sees ahead
    keys = end - begin
    if T.window:
        keys = tl.minimum(keys, tl.where(span.key_count > 0, 2 * T.window, T.window) + T.rows)
    segments = segment_of(tl.maximum(end - 1, 0), T) - segment_of(begin, T) + 1
    return tl.where(is_taken, tl.cdiv(rows, T.rows), 0), keys, span.tokens.to(tl.int64) * segments


@triton.jit(do_not_specialize=["is_narrow", "narrow_rows", "lanes", "fewest_keys", "room"])
def _list_work(
    items: tl.tensor,
    spans: tl.tensor,
    ahead: tl.tensor,
    is_narrow: tl.tensor,
    narrow_rows: tl.tensor,
    lanes: tl.tensor,
    fewest_keys: tl.tensor,
    room: tl.tensor,
    T: tl.constexpr,
) -> None:
    """A program lists one span's items. To find their place, it sizes all the spans."""
    entry, entries, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, _LANES)
    work = tl.full((), 0, tl.int64)
    for base in range(0, entries, _LANES):
        tiles, keys, _ = _sizes(spans, base + lane, is_narrow, narrow_rows, T)
        work += tl.sum(tiles.to(tl.int64) * keys)
    target = tl.maximum(tl.cdiv(work, lanes), fewest_keys).to(tl.int32)

    total, splits, count, pieces = entry * 0, entry * 0, entry * 0, entry * 0
    splits_before, wholes_before = entry * 0, entry * 0
    asked, parts = work * 0, work * 0
    for base in range(0, entries, _LANES):
        tiles, keys, wants = _sizes(spans, base + lane, is_narrow, narrow_rows, T)
        wants = tl.where((tiles > 0) & (keys >= 2 * target) & (wants <= room), wants, 0)
        is_split = (wants > 0) & (asked + tl.cumsum(wants) <= room)
        each = tl.where(is_split, keys // target, 1)
        is_own, is_before, counts = base + lane == entry, base + lane < entry, tiles * each
        total += tl.sum(counts)
        splits += tl.sum(tl.where(is_split, counts, 0))
        count += tl.sum(tl.where(is_own, counts, 0))
        pieces += tl.sum(tl.where(is_own, each, 0))
        splits_before += tl.sum(tl.where(is_before & is_split, counts, 0))
        wholes_before += tl.sum(tl.where(is_before & ~is_split, counts, 0))
        asked += tl.sum(wants)
        parts += tl.sum(tl.where(is_before, wants, 0))
    _store_all(items, (total, splits), entry == 0)

    span = _load_span(spans + entry * _SPAN, entry >= 0)
    first = 1 + tl.where(pieces > 1, splits_before, splits + wholes_before)
    begin, _ = _keys(span, 0, 0, None, T)
    origin = parts.to(tl.int32) - segment_of(begin, T) * span.tokens
    for base in range(0, count, _LANES):
        # From the back, since later tokens have more keys and should not be left to the end.
        number = base + lane
        first_row, piece = (count - 1 - number) // pieces * T.rows, number % pieces
        low, high = _piece(span, first_row, piece, pieces, ahead, T)
        at = items + (first + number) * _ITEM
        _store_all(at, span, number < count)
        _store_all(at + _SPAN, (first_row, low, high, piece, pieces, origin), number < count)


@triton.jit
def _piece(
    span: "Span",
    first_row: tl.tensor,
    piece: tl.tensor,
    pieces: tl.tensor,
    ahead: tl.tensor,
    T: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The keys of the segments that start within an even share of the tile's. There may be none."""
    begin, end = keys_of_tile(span, first_row, ahead, T)
    step = tl.cdiv(end - begin, pieces)
    low = tl.where(piece > 0, boundary_from(begin + piece * step, T), begin)
    return tl.minimum(low, end), tl.minimum(boundary_from(begin + (piece + 1) * step, T), end)
