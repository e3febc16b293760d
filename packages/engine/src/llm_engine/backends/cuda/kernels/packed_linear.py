"""Products with quantized matrices, whose bits do not depend on the batch.

A matrix with too few rows to fill the device is cut into segments of inputs, by its shape alone.
In a small batch each segment has its own programs, and a second kernel adds up their sums. In a
large one a program takes them in turn, and adds them in the same order.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.codes import multiply_packed, outputs
from llm_engine.backends.cuda.kernels.linear import finish, place
from llm_engine.backends.cuda.packed import WORDS, Packed, PackedLayout


@dataclass(frozen=True)
class _Tile:
    tokens: int
    rows: int  # of the weight; at least the 64 that wgmma needs, so that all use one instruction
    warps: int
    most_stages: int

    def options(self, form: PackedLayout, item_size: int, chip: DeviceProperties) -> dict[str, int]:
        """Returns the launch's options. Four warps leave room for a second tile.

        That one decodes while the first waits.
        """
        groups = 2 * 4 * item_size  # bytes of a row's scales and zeros, at most
        stage = self.tokens * form.depth * item_size + self.rows * (4 * WORDS + groups)
        fitting = chip.shared_memory * self.warps // 8 // stage
        return {"num_warps": self.warps, "num_stages": max(2, min(self.most_stages, fitting))}


SMALL, MEDIUM, _LARGE = _Tile(16, 64, 4, 6), _Tile(64, 64, 4, 4), _Tile(128, 128, 8, 4)
_FEWEST_TURNS = 8  # in a segment; fewer would not fill the pipeline of loads
_MERGED_TOKENS, _MERGED_ROWS = 4, 256


def matmul(
    allocate: Callable[..., Tensor],
    out: Tensor,
    x: Tensor,
    matrix: Packed,
    chip: DeviceProperties,
    addend: Tensor | None,
) -> None:
    tokens, form = len(x), matrix.form
    tile, segments = _choose_tile(tokens, matrix, x.element_size(), chip), _segments(form, chip)
    is_split = segments > 1 and tokens <= MEDIUM.tokens
    parts = allocate(segments * tokens, form.rows, dtype=torch.float32) if is_split else None
    ending = (
        *(out, parts, matrix.bias, addend, tokens, segments, matrix.outputs, out.stride(0)),
        *(0 if addend is None else addend.stride(0), matrix.activation.value),
        matrix.activation.is_gated,
    )
    tiles = triton.cdiv(tokens, tile.tokens) * triton.cdiv(form.rows, tile.rows)
    _packed_matmul[(tiles, segments if is_split else 1)](
        *(x, *matrix.operands, *ending, x.stride(0), tile.tokens, tile.rows),
        **tile.options(form, x.element_size(), chip),
        **EXACT,
    )
    if is_split:
        grid = triton.cdiv(tokens, _MERGED_TOKENS), triton.cdiv(form.rows, _MERGED_ROWS)
        _add_segments[grid](matrix.factors, form, *ending, _MERGED_TOKENS, _MERGED_ROWS, **EXACT)


def _choose_tile(tokens: int, matrix: Packed, item_size: int, chip: DeviceProperties) -> _Tile:
    """Returns the tile for so many tokens. It changes only at powers of two."""
    if tokens <= SMALL.tokens or item_size == 4:  # fp32 has no tensor cores to feed
        return SMALL
    form = matrix.form
    # Segments need two tiles of sums. Large ones spill without wgmma, or beside zeros.
    if (form.run > 2 or matrix.zeros is not None) and _segments(form, chip) > 1:
        return MEDIUM
    programs = triton.next_power_of_2(tokens) // _LARGE.tokens * triton.cdiv(form.rows, _LARGE.rows)
    return _LARGE if programs >= 0.7 * chip.multiprocessors else MEDIUM


def _segments(form: PackedLayout, chip: DeviceProperties) -> int:
    """Returns enough segments for two programs on each multiprocessor."""
    wanted = round(2 * chip.multiprocessors / triton.cdiv(form.rows, SMALL.rows))
    return max(1, min(wanted, form.turns // _FEWEST_TURNS, 8))


@triton.jit(do_not_specialize=["tokens"])
def _packed_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    F: tl.constexpr,
    out: tl.tensor,
    parts: tl.tensor,  # [segments, tokens, rows], or None if a program takes all the segments
    bias: tl.tensor,
    addend: tl.tensor,
    tokens: tl.tensor,
    SEGMENTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    X_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_token, first_row = place(tokens, F.rows, TOKENS, ROWS)
    token, only = tl.arange(0, TOKENS)[:, None], tl.full((), 0, tl.int32)
    x += first_token.to(tl.int64) * X_STRIDE
    starts, has_token = token * X_STRIDE, token < tokens - first_token
    segment = tl.program_id(1)
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    for i in range(SEGMENTS if parts is None else 1):
        begin, end = (segment + i) * F.turns // SEGMENTS, (segment + i + 1) * F.turns // SEGMENTS
        sums += multiply_packed(
            x, starts, has_token, codes, scales, zeros, only, first_row, begin, end, F, ROWS
        )
    if parts is None:
        sums, values = outputs(sums, factors, only, first_row, F, GATED)
        finish(
            *(out, sums, values, bias, addend, first_token, first_row // (2 if GATED else 1)),
            *(tokens, OUTPUTS, OUT_STRIDE, ADDEND_STRIDE, ACTIVATION, GATED),
        )
    else:
        row = first_row + tl.arange(0, ROWS)[None, :]
        at = (segment * tokens + first_token + token) * F.rows + row
        tl.store(parts + at, sums, has_token & (row < F.rows))


@triton.jit(do_not_specialize=["tokens"])
def _add_segments(
    factors: tl.tensor,
    F: tl.constexpr,
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    tokens: tl.tensor,
    SEGMENTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ADDEND_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    first_token, first_row = tl.program_id(0) * TOKENS, tl.program_id(1) * ROWS
    token, row = (
        first_token + tl.arange(0, TOKENS)[:, None],
        first_row + tl.arange(0, ROWS)[None, :],
    )
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    for segment in tl.static_range(SEGMENTS):
        at = (segment * tokens + token) * F.rows + row
        sums += tl.load(parts + at, (token < tokens) & (row < F.rows), 0.0)
    sums, values = outputs(sums, factors, 0, first_row, F, GATED)
    finish(
        *(out, sums, values, bias, addend, first_token, first_row // (2 if GATED else 1)),
        *(tokens, OUTPUTS, OUT_STRIDE, ADDEND_STRIDE, ACTIVATION, GATED),
    )
