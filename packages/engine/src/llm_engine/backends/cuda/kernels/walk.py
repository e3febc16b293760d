"""The walk over a sequence's tokens and pages, which all scans share. See `backends.states`.

A program is one warp, and keeps a tile of one sequence's state in registers. Replayed, own and
draft tokens go through one loop, with one copy of the update. Whatever depends on the engine's
settings is a run-time value, so the same machine code computes a token in every case.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.states import FIRST_CHECKPOINT, LANES, SCAN_COLUMNS, LayerState, Scan

_TILE_FLOATS = 1024  # 32 for each thread. A state of 2 MiB then has a warp for each scheduler.
_LOGGED_COLUMNS = 1024

_LIVE, _SOURCE = tl.constexpr(Scan.LIVE.value), tl.constexpr(Scan.SOURCE.value)
_ROW, _COUNT = tl.constexpr(Scan.ROW.value), tl.constexpr(Scan.COUNT.value)
_DRAFT_ROW, _DRAFTS = tl.constexpr(Scan.DRAFT_ROW.value), tl.constexpr(Scan.DRAFTS.value)
_REPLAYED, _STOPS = tl.constexpr(Scan.REPLAYED.value), tl.constexpr(Scan.STOPS.value)
_COLUMNS, _FIRST_CHECKPOINT = tl.constexpr(int(SCAN_COLUMNS)), tl.constexpr(FIRST_CHECKPOINT)
_CHECKPOINTS = tl.constexpr(LANES - FIRST_CHECKPOINT)

Values = tuple[tl.tensor, ...]
Selection = tuple[tl.tensor, tl.tensor]  # indices, and a mask of those that exist


class Pool(NamedTuple):
    """A `LayerState` as kernels take it.

    Its numbers count floats. Being multiples of `GRAIN`, they never make Triton compile a variant.
    """

    memory: Tensor
    pages: Tensor
    scans: Tensor
    page: int
    room: int  # in all the pages of a row
    offset: int
    log_offset: int
    log_stride: int


class Rows(NamedTuple):
    """A scan's result and inputs, with a row for each token. Logged inputs come first."""

    out: Tensor
    inputs: tuple[Tensor, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, out: Tensor, *inputs: Tensor) -> "Rows":
        return cls(out, inputs, tuple(x.stride(0) for x in inputs))


@dataclass(frozen=True)
class Tiling:
    """Cuts a state into tiles of whole channels.

    It decides the order of sums, so it follows from the state's sizes alone.
    """

    heads: int
    width: int  # the channels of a head, each of which gives one column of the result
    size: int  # the elements of a channel
    channels: int  # of a tile
    elements: int
    logged: tuple[int, ...]  # the widths of the inputs that the log keeps, side by side

    @classmethod
    def of(
        cls, heads: int, width: int, size: int, logged: Sequence[Tensor], most_channels: int = 32
    ) -> "Tiling":
        elements = triton.next_power_of_2(size)
        fitting = min(max(_TILE_FLOATS // elements, 1), most_channels)
        channels = min(triton.next_power_of_2(width), fitting)
        return cls(heads, width, size, channels, elements, tuple(x.shape[1] for x in logged))

    @property
    def tiles(self) -> int:
        return self.heads * -(-self.width // self.channels)


def scan(
    kernel: Any,
    rows: Rows,
    batch: Batch,
    state: LayerState,
    tiling: Tiling,
    *parameters: object,
    log_factor: Tensor | None = None,
) -> None:
    """Launches a kernel that calls `walk`, and then logs the drafts' inputs, times `log_factor`.

    Many programs replay the same floats of the old log, so only a later launch may overwrite them.
    """
    memory, pages, page = state.memory, state.pages, state.memory.stride(0)
    places = state.offset, state.log_offset, state.log_stride
    pool = Pool(memory, pages, state.scans, page, pages.stride(0) * page, *places)
    sequences = min(len(batch.slots), len(pages) // LANES)  # their entries come first
    kernel[(tiling.tiles, sequences)](pool, rows, *parameters, tiling, num_warps=1, **EXACT)
    if state.log_stride:
        _log_drafts[(triton.cdiv(max(tiling.logged), _LOGGED_COLUMNS), sequences)](
            *(pool, rows, log_factor, 0 if log_factor is None else log_factor.stride(0)),
            *(tiling, _LOGGED_COLUMNS),
            **EXACT,
        )


@triton.jit
def is_idle(pool: "Pool") -> tl.tensor:
    """Whether this program's entry is a draft's or a spare one."""
    return tl.load(pool.scans + tl.program_id(1) * _COLUMNS + _COUNT) == 0


@triton.jit
def own_tile(T: tl.constexpr) -> "tuple[tl.tensor, Selection, Selection, Selection]":
    """Returns this program's head, its channels among all heads', their elements, and its floats.

    A tile is [channels, elements], as a state lies. Were its last axis not the contiguous one,
    Triton would look up the pages in another layout, and pass each address through shared memory.
    """
    TILES: tl.constexpr = (T.width + T.channels - 1) // T.channels
    head, element = tl.program_id(0) // TILES, tl.arange(0, T.elements)[None, :]
    within = tl.program_id(0) % TILES * T.channels + tl.arange(0, T.channels)[:, None]
    channel, has_channel, has_element = head * T.width + within, within < T.width, element < T.size
    floats = channel * T.size + element, has_channel & has_element
    return head, (channel, has_channel), (element, has_element), floats


@triton.jit
def walk(
    pool: "Pool",
    rows: "Rows",
    floats: "tuple[Selection, ...]",
    read: "tuple[Selection, ...]",
    written: "Selection",
    update: tl.constexpr,
    parameters: "Values",
    reach: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Scans this program's entry. `read` has its columns of each input, and `written` of `out`.

    The state is a tuple with a tile for each of `floats`. `update(state, inputs, parameters, T)`
    returns the next one, and the token's result. In a replay, an input that is not logged is 1.

    If a state depends on the last `reach` tokens alone, the walk skips all that it can, and writes
    results only for the first `reach` of the entry's own rows, and for its drafts.
    """
    plan = pool.scans + tl.program_id(1) * _COLUMNS
    live, source = tl.load(plan + _LIVE), tl.load(plan + _SOURCE)
    replayed = tl.load(plan + _REPLAYED)
    kept = replayed + tl.load(plan + _COUNT)
    total = kept + tl.load(plan + _DRAFTS)
    # What to add to a token's turn to get its row.
    own, drafted = tl.load(plan + _ROW) - replayed, tl.load(plan + _DRAFT_ROW) - kept
    state: "Values" = ()
    for i in tl.static_range(len(floats)):
        state += (_load(pool, source, pool.offset + floats[i][0], floats[i][1] & (source >= 0)),)

    turn, stop, row = tl.full((), 0, tl.int32), _next_stop(plan, 0, kept), own + replayed
    ahead = read_row(rows, row, read)
    while turn < total:
        inputs = [x.to(tl.float32) for x in ahead]
        following, has_result = turn + 1, turn >= replayed
        if reach is not None:
            if following - replayed >= reach:
                following = tl.maximum(following, stop - reach)
            has_result &= (turn - replayed < reach) | (turn >= kept)
        at = rows.out + row.to(tl.int64) * (T.heads * T.width) + written[0]
        # The next token's inputs arrive while this one is computed. If the branch came before
        # their loads, ptxas would put those off for most of the turn.
        row = tl.minimum(tl.maximum(following, replayed), total - 1)
        row += tl.where(row < kept, own, drafted)
        ahead = read_row(rows, row, read)
        if turn < replayed:
            inputs = _read_log(pool, live, turn, read, T)
        state, result = update(state, inputs, parameters, T)
        tl.store(at, result, written[1] & has_result)
        if turn + 1 == stop:
            _store_copies(pool, plan, floats, state, stop, kept)
            stop = _next_stop(plan, stop, kept)
        turn = following


@triton.jit
def _next_stop(plan: tl.tensor, taken: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """Returns after how many tokens the state is next stored, or 0 if it never is."""
    turns = tl.load(plan + _STOPS + tl.arange(0, _CHECKPOINTS))
    return tl.where(taken < kept, tl.min(tl.where(turns > taken, turns, kept)), 0)


@triton.jit
def _store_copies(
    pool: "Pool",
    plan: tl.tensor,
    floats: "tuple[Selection, ...]",
    state: "Values",
    taken: tl.tensor,
    kept: tl.tensor,
) -> None:
    """Stores the state in each checkpoint whose turn it is, and if it is, as the live one."""
    for lane in range(_CHECKPOINTS + 1):
        is_checkpoint = lane < _CHECKPOINTS
        if tl.load(plan + _STOPS + lane, is_checkpoint, kept) == taken:
            row = tl.load(plan + _LIVE) + tl.where(is_checkpoint, _FIRST_CHECKPOINT + lane, 0)
            for i in tl.static_range(len(floats)):
                _store(pool, row, pool.offset + floats[i][0], state[i], floats[i][1])


@triton.jit
def read_row(rows: "Rows", row: tl.tensor, read: "tuple[Selection, ...]") -> "Values":
    """Does not widen the inputs, since that would wait for them."""
    inputs: "Values" = ()
    row = row.to(tl.int64)
    for i in tl.static_range(len(read)):
        inputs += (tl.load(rows.inputs[i] + row * rows.strides[i] + read[i][0], read[i][1], 0.0),)
    return inputs


@triton.jit
def _read_log(
    pool: "Pool", live: tl.tensor, draft: tl.tensor, read: "tuple[Selection, ...]", T: tl.constexpr
) -> "Values":
    inputs: "Values" = ()
    start = pool.log_offset + draft * pool.log_stride
    for i in tl.static_range(len(read)):
        if i < len(T.logged):
            inputs += (_load(pool, live, start + read[i][0], read[i][1]),)
            start += T.logged[i]
        else:
            inputs += (tl.full(read[i][0].shape, 1, tl.float32),)
    return inputs


@triton.jit
def _log_drafts(
    pool: "Pool",
    rows: "Rows",
    factor: tl.tensor,
    factor_stride: tl.tensor,
    T: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if is_idle(pool):
        return
    plan = pool.scans + tl.program_id(1) * _COLUMNS
    live, first = tl.load(plan + _LIVE), tl.load(plan + _DRAFT_ROW).to(tl.int64)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for draft in range(tl.load(plan + _DRAFTS)):
        row, start = first + draft, pool.log_offset + draft * pool.log_stride
        for i in tl.static_range(len(T.logged)):
            inside = column < T.logged[i]
            x = tl.load(rows.inputs[i] + row * rows.strides[i] + column, inside).to(tl.float32)
            if factor is not None:
                x *= tl.load(factor + row * factor_stride + column, inside).to(tl.float32)
            _store(pool, live, start + column, x, inside)
            start += T.logged[i]


@triton.jit
def _load(pool: "Pool", row: tl.tensor, floats: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(_address(pool, row, floats, mask), mask, 0.0)


@triton.jit
def _store(pool: "Pool", row: tl.tensor, floats: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(_address(pool, row, floats, mask), x, mask)


@triton.jit
def _address(pool: "Pool", row: tl.tensor, floats: tl.tensor, mask: tl.tensor) -> tl.tensor:
    page = tl.load(pool.pages + row * (pool.room // pool.page) + floats // pool.page, mask, 0)
    return pool.memory + page.to(tl.int64) * pool.page + floats % pool.page
