"""Decodes the words of a `Packed` to weights, in registers.

A decoder takes words with a code at the bottom of each half, and gives both codes exactly, as
16-bit floats. It uses bit operations on the whole word, since converting integers is slow.
"""

import triton
import triton.language as tl

from llm_engine.backends.cuda.packed import WORDS
from llm_engine.backends.quantized import Coding

_WORDS = tl.constexpr(WORDS)
_INT4 = tl.constexpr(Coding.INT4.value)
_INT8 = tl.constexpr(Coding.INT8.value)


@triton.jit
def _int4(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Decodes int4: the code plus 8 becomes the last digits of 128 or 1024, whose last is 1."""
    if tl.bfloat16 == TYPE:
        codes = _fma(_halves(words & 0x000F000F ^ 0x43084308, TYPE), 1.0, -136.0)
    else:
        codes = _fma(_halves(words & 0x000F000F ^ 0x64086408, TYPE), 1.0, -1032.0)
    return codes


@triton.jit
def _int8(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Decodes int8 likewise. bf16 has room for seven bits, so the sign chooses -128 or -256."""
    if tl.bfloat16 == TYPE:
        low = _halves(words & 0x007F007F | 0x43004300, TYPE)
        codes = _fma(_halves(words & 0x00800080 | 0x43004300, TYPE), -1.0, low)
    else:
        codes = _fma(_halves(words & 0x00FF00FF ^ 0x64806480, TYPE), 1.0, -1152.0)
    return codes


@triton.jit
def _fp8(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Decodes fp8: the fields move to their places, and a power of two corrects the bias."""
    signs, sizes = (words & 0x00800080) << 8, words & 0x007F007F
    if tl.bfloat16 == TYPE:
        codes = _fma(_halves(signs | sizes << 4, TYPE), 2.0**120, 0.0)
    else:
        codes = _fma(_halves(signs | sizes << 7, TYPE), 2.0**8, 0.0)
    return codes


@triton.jit
def _halves(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(TYPE, bitcast=True)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Multiplies and adds in the type of `a`: the only arithmetic of sm_80 for pairs of bf16."""
    return tl.fma(a, tl.full(a.shape, b, a.dtype), tl.cast(c, a.dtype).broadcast_to(a.shape))


@triton.jit
def weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,  # [rows, 1]
    has_row: tl.tensor,
    turn: tl.tensor,
    F: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, depth]: one turn of these rows, without their factors."""
    ROWS: tl.constexpr = row.shape[0]
    NARROW: tl.constexpr = tl.bfloat16 if tl.bfloat16 == TYPE else tl.float16
    codes += tl.cast(turn, tl.int64) * (F.rows * _WORDS)
    words = tl.load(codes + (row * _WORDS + tl.arange(0, _WORDS)[None, :]), has_row, 0)
    if F.coding == _INT4:
        values = _int4(
            tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)), NARROW
        )
    elif F.coding == _INT8:
        values = _int8(tl.join(words, words >> 8), NARROW)
    else:
        values = _fp8(tl.join(words, words >> 8), NARROW)
    # From [row, thread, word, run, column] to the order of the columns. No value leaves its thread.
    values = values.to(TYPE).reshape(ROWS, 4, 4, F.depth // _WORDS // F.run, F.run)
    values = values.permute(0, 2, 3, 1, 4)
    values = values.reshape(ROWS, 4, F.depth // 4)
    # A word's columns are in one group. With four to a row, these loads are wide enough to queue.
    at = (turn * 4 + tl.arange(0, 4)[None, :]) // (F.group * 4 // F.depth) * F.rows + row
    if zeros is not None:
        values = _fma(_of_groups(zeros + at, has_row, values), -1.0, values)
    if scales is not None:
        values = tl.fma(values, _of_groups(scales + at, has_row, values), tl.zeros_like(values))
    return values.reshape(ROWS, F.depth)


@triton.jit
def _of_groups(at: tl.tensor, has_row: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.load(at, has_row, 0.0).to(like.dtype)[:, :, None].broadcast_to(like.shape)
