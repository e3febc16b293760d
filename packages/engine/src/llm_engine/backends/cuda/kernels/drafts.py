"""Writing drafts after a sequence's tokens, and laying them out for the target to score."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cuda.kernels import EXACT
from llm_proto.speculation import MAX_DRAFT_TOKENS

_TILE = 256
_LONGEST = tl.constexpr(triton.next_power_of_2(MAX_DRAFT_TOKENS))


def match(slots: Tensor, widths: Tensor, least: int, most: int, state: SlotState) -> None:
    _match[(len(slots),)](
        slots,
        widths,
        state.tokens,
        state.lengths,
        state.drafted,
        state.grades,
        state.tokens.stride(0),
        widths.shape[1],
        least,
        most,
        4 * _TILE,
        **EXACT,
    )


@triton.jit
def _match(
    slots: tl.tensor,
    widths: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    drafted: tl.tensor,
    grades: tl.tensor,
    tokens_stride: tl.tensor,
    GRADES: tl.constexpr,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    widths += tl.program_id(0) * GRADES
    lanes = tl.arange(0, TILE)
    if tl.max(tl.load(widths + lanes, lanes < GRADES, 0)) == 0:
        return
    slot = tl.load(slots + tl.program_id(0))
    history, length = tokens + slot.to(tl.int64) * tokens_stride, tl.load(lengths + slot)
    best = tl.zeros((TILE,), tl.int64)  # a match's size, above the position after it
    for base in range(0, length, TILE):
        end = base + lanes
        alive, sizes = end < length, tl.zeros((TILE,), tl.int64)
        for back in range(1, tl.minimum(MOST + 1, length)):
            alive &= tl.load(history + end - back, alive & (end >= back), -1) == tl.load(
                history + length - back
            )
            sizes += alive.to(tl.int64)
        best = tl.maximum(best, sizes << 32 | end.to(tl.int64))
    size, source = (tl.max(best) >> 32).to(tl.int32), tl.max(best).to(tl.int32)
    grade = tl.full((), 0, tl.int32)
    for bit in tl.static_range(GRADES - 1):
        grade += ((size >= LEAST) & (size >> bit > 0)).to(tl.int32)
    width = tl.load(widths + grade, grade > 0, 0)
    depth = tl.arange(0, _LONGEST)
    copied = tl.load(history + source + depth % tl.maximum(length - source, 1), depth < width)
    tl.store(history + length + depth, copied, depth < width)
    tl.store(drafted + slot, width)
    tl.store(grades + slot, grade)


def propose(chosen: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> None:
    _propose[(triton.cdiv(len(slots), _TILE),)](
        chosen,
        slots,
        ends,
        state.tokens,
        state.lengths,
        state.computed,
        state.drafted,
        state.tokens.stride(0),
        len(slots),
        _TILE,
        **EXACT,
    )


@triton.jit(do_not_specialize=["rows"])
def _propose(
    chosen: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    drafted: tl.tensor,
    tokens_stride: tl.tensor,
    rows: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    slot, end = tl.load(slots + row, row < rows, 0), tl.load(ends + row, row < rows, 0)
    token, count = tl.load(chosen + row, row < rows, -1), tl.load(drafted + slot)
    position = tl.load(computed + slot) + end
    is_next = (end != 0) & (token >= 0) & (position == tl.load(lengths + slot) + count)
    tl.store(tokens + slot.to(tl.int64) * tokens_stride + position, token, is_next)
    tl.store(drafted + slot, count + 1, is_next)


def append(batch: Batch, tokens: int, sequences: int, state: SlotState) -> None:
    _append[(1,)](
        batch.sizes,
        batch.slots,
        batch.starts,
        batch.ends,
        batch.token_ids,
        batch.token_slots,
        state.tokens,
        state.lengths,
        state.drafted,
        state.draft_entries,
        state.tokens.stride(0),
        tokens,
        sequences,
        len(batch.slots) - sequences,
        _TILE,
        **EXACT,
    )


@triton.jit(do_not_specialize=["first_row", "sequences", "room"])
def _append(
    sizes: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    token_ids: tl.tensor,
    token_slots: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    drafted: tl.tensor,
    draft_entries: tl.tensor,
    tokens_stride: tl.tensor,
    first_row: tl.tensor,
    sequences: tl.tensor,
    room: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    lanes, total = tl.arange(0, TILE), tl.full((), 0, tl.int32)
    for base in range(0, sequences, TILE):
        inside = base + lanes < sequences
        slot = tl.load(slots + base + lanes, inside, 0)
        count = tl.load(drafted + slot, inside, 0)
        first = total + tl.cumsum(count) - count
        tl.store(draft_entries + slot, sequences + first, inside)
        draft = tokens + slot.to(tl.int64) * tokens_stride + tl.load(lengths + slot)
        for depth in range(tl.max(count)):
            at, exists = first + depth, depth < count
            tl.store(token_ids + first_row + at, tl.load(draft + depth, exists), exists)
            tl.store(slots + sequences + at, slot, exists)
            tl.store(ends + sequences + at, depth + 2, exists)
            tl.store(starts + sequences + at + 1, first_row + at + 1, exists)
        total += tl.sum(count)
    for base in range(total, room, TILE):
        spare = base + lanes
        tl.store(slots + sequences + spare, 0, spare < room)
        tl.store(ends + sequences + spare, 0, spare < room)
        tl.store(starts + sequences + spare + 1, first_row + total, spare < room)
        tl.store(token_slots + first_row + spare, -1, spare < room)
    tl.store(sizes, first_row + total)
    tl.store(sizes + 1, sequences + total)


def successors(out: Tensor, batch: Batch, state: SlotState) -> None:
    _successors[(triton.cdiv(len(out), _TILE),)](
        out,
        batch.token_slots,
        batch.positions,
        state.tokens,
        state.tokens.stride(0),
        len(out),
        _TILE,
        **EXACT,
    )


@triton.jit(do_not_specialize=["rows"])
def _successors(
    out: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    rows: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    slot = tl.load(token_slots + row, row < rows, -1).to(tl.int64)
    at = tokens + slot * tokens_stride + tl.load(positions + row, row < rows, 0) + 1
    tl.store(out + row, tl.load(at, slot >= 0, 0), row < rows)


def spread(out: Tensor, logits: Tensor, columns: Tensor) -> None:
    _spread[(len(out), triton.cdiv(len(columns), 8 * _TILE))](
        out, logits, columns, len(columns), out.stride(0), logits.stride(0), 8 * _TILE, **EXACT
    )


@triton.jit
def _spread(
    out: tl.tensor,
    logits: tl.tensor,
    columns: tl.tensor,
    VOCAB: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    column = tl.load(columns + token, token < VOCAB, -1)
    values = tl.load(logits + row * STRIDE + column, column >= 0, 0.0).to(tl.float32)
    tl.store(
        out + row * OUT_STRIDE + token, tl.where(column >= 0, values, float("-inf")), token < VOCAB
    )
