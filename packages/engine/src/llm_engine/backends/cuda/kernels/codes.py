"""Decodes the words of a `Packed` to weights, in registers.

A decoder takes words with a code at the bottom of each half, and gives both codes exactly, as
16-bit floats. It uses bit operations on the whole word, since converting integers is slow.
"""

import triton
import triton.language as tl

from llm_engine.backends.cuda.packed import E2M1, FP8
from llm_engine.backends.cuda.words import E2M1_SIGNS, E2M1_SIZES, WORDS

_WORDS = tl.constexpr(WORDS)
_FP8, _E2M1 = tl.constexpr(FP8), tl.constexpr(E2M1)
_SIGNS, _SIZES = tl.constexpr(E2M1_SIGNS), tl.constexpr(E2M1_SIZES)
_BOTH = tl.constexpr(0x00010001)  # times a mask for one half, that for both


@triton.jit
def _small(words: tl.tensor, BITS: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Decodes integers of up to six bits, from words that have nothing else.

    A code plus half of its range becomes the last digits of 128 or 1024, whose last is 1.
    """
    HALF: tl.constexpr = 1 << (BITS - 1)
    if tl.bfloat16 == TYPE:
        codes = _fma(_halves(words ^ (0x4300 + HALF) * _BOTH, TYPE), 1.0, -128.0 - HALF)
    else:
        codes = _fma(_halves(words ^ (0x6400 + HALF) * _BOTH, TYPE), 1.0, -1024.0 - HALF)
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
def _e2m1(words: tl.tensor, FIELD: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Moves the bits of each half's code `FIELD` to their places. The scale corrects the bias."""
    PLACE: tl.constexpr = 6 if tl.bfloat16 == TYPE else 9
    SIGN: tl.constexpr = _SIGNS[FIELD]
    SIZE: tl.constexpr = _SIZES[FIELD]
    sizes = words << (PLACE - SIZE) if PLACE >= SIZE else words >> (SIZE - PLACE)
    return words << (15 - SIGN) & -0x7FFF8000 | sizes & (7 << PLACE) * _BOTH


@triton.jit
def _e2m1_scales(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Decodes four scales from each word, times 2**126 or 2**14, which the codes lack."""
    pairs = tl.join(words, words >> 8) & 0x00FF00FF
    return _halves(pairs << 4 | 0x70007000 if tl.bfloat16 == TYPE else pairs << 7, TYPE)


@triton.jit
def _nibbles(words: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))


@triton.jit
def _high_bits(at: tl.tensor, row: tl.tensor, has_row: tl.tensor, MORE: tl.constexpr) -> tl.tensor:
    """The codes' bits beyond the fourth, in their places."""
    words = tl.load(at + (row * (4 * MORE) + tl.arange(0, 4 * MORE)[None, :]), has_row, 0)
    spread = tl.join(words, words >> 2)
    if MORE == 1:
        spread = tl.join(spread, spread >> 1)
    return (_nibbles(spread.reshape(row.shape[0], _WORDS)) & ((1 << MORE) - 1) * _BOTH) << 4


@triton.jit
def _halves(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(TYPE, bitcast=True)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Multiplies and adds in the type of `a`: the only arithmetic of sm_80 for pairs of bf16."""
    return tl.fma(a, tl.full(a.shape, b, a.dtype), tl.cast(c, a.dtype).broadcast_to(a.shape))


@triton.jit
def _product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies in pairs. Left to pair them, ptxas swaps the halves of each word and back."""
    if a.dtype == tl.float32:
        product = a * b
    else:
        PAIRS: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        product = tl.inline_asm_elementwise(
            "fma.rn." + PAIRS + " $0, $1, $2, $3;",
            "=r,r,r,r",
            [a, b, tl.zeros_like(a)],
            dtype=a.dtype,
            is_pure=True,
            pack=2,
        )
    return product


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
    BITS: tl.constexpr = F.bits
    PARTS: tl.constexpr = F.parts
    codes += tl.cast(turn, tl.int64) * (F.rows * F.words)
    words = tl.load(codes + (row * _WORDS + tl.arange(0, _WORDS)[None, :]), has_row, 0)
    if F.coding == _E2M1:
        even = tl.join(_e2m1(words, 0, NARROW), _e2m1(words, 2, NARROW))
        odd = tl.join(_e2m1(words, 1, NARROW), _e2m1(words, 3, NARROW))
        values = _halves(tl.join(even, odd), NARROW)
    elif F.coding == _FP8:
        values = _fp8(tl.join(words, words >> 8), NARROW)
    elif BITS == 8:
        values = _int8(tl.join(words, words >> 8), NARROW)
    else:
        fields = _nibbles(words) & 0x000F000F
        if BITS > 4:
            fields |= _high_bits(codes + F.rows * _WORDS, row, has_row, BITS - 4)
        values = _small(fields, BITS, NARROW)
    # From [row, thread, word, run, column] to the order of the columns. No value leaves its thread.
    values = values.to(TYPE).reshape(ROWS, 4, 4, F.depth // _WORDS // F.run, F.run)
    values = values.permute(0, 2, 3, 1, 4)
    values = values.reshape(ROWS, PARTS, F.depth // PARTS)
    at = (turn * PARTS + tl.arange(0, PARTS)[None, :]) // (
        F.group * PARTS // F.depth
    ) * F.rows + row
    if F.coding == _E2M1:
        at = (turn * (PARTS // 4) + tl.arange(0, PARTS // 4)[None, :]) * F.rows + row
        own = _e2m1_scales(tl.load(scales + at, has_row, 0), NARROW).reshape(ROWS, PARTS)
        values = _product(values, _spread(own, values))
    elif F.has_offsets:
        offsets = _of_groups(zeros + at, has_row, values)
        values = tl.fma(values, _of_groups(scales + at, has_row, values), offsets)
    else:
        if zeros is not None:
            values = _fma(_of_groups(zeros + at, has_row, values), -1.0, values)
        if scales is not None:
            values = tl.fma(values, _of_groups(scales + at, has_row, values), tl.zeros_like(values))
    return values.reshape(ROWS, F.depth)


@triton.jit
def _of_groups(at: tl.tensor, has_row: tl.tensor, like: tl.tensor) -> tl.tensor:
    return _spread(tl.load(at, has_row, 0.0), like)


@triton.jit
def _spread(by_group: tl.tensor, like: tl.tensor) -> tl.tensor:
    return by_group.to(like.dtype)[:, :, None].broadcast_to(like.shape)
