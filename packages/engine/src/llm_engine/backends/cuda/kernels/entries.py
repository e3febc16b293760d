"""The numbers in a KV cache: floats, or in a cache of uint8, the bits of float8_e4m3fn."""

from typing import NamedTuple

import triton
import triton.language as tl

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.cuda.driver import DeviceProperties


class BlockLayout(NamedTuple):
    """Where entries lie in a block, which is [planes, block_size, pitch].

    A KV head's keys are in the plane of its number. Values of the same size have planes of their
    own, after those. A narrower value follows its key, and a latent is the start of its key.
    """

    pitch: int
    planes: int
    values_at: int  # elements from a key to its value

    @classmethod
    def of(cls, shape: AttentionShape, block_size: int) -> "BlockLayout":
        size, heads = shape.head_size, shape.kv_heads
        if shape.latent:
            return cls(size, 1, 0)
        if shape.value_size < size:
            return cls(size + shape.value_size, heads, size)
        return cls(size, 2 * heads, heads * block_size * size)


def converts_fp8(chip: DeviceProperties) -> bool:
    """Whether the GPU has an instruction for fp8. For the others, Triton refuses the very type."""
    return chip.capability >= (8, 9)


@triton.jit
def narrow(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Rounds to the queries' type, and what is too large for fp16 becomes NaN.

    A score could hide an infinity, as a weight of 0.
    """
    if tl.float16 == TYPE:
        x = tl.where(tl.abs(x) > 65504.0, float("nan"), x)
    return x.to(TYPE)


@triton.jit
def store_entries(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Rounds fp32 to the nearest, and ties to even. 8 bits saturate."""
    if at.dtype.element_ty == tl.uint8:
        size = tl.where(tl.abs(x) > 448.0, 448.0, tl.abs(x))
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        # The last place of 2**14 is worth 2**-9, as is that of a subnormal.
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
        code = tl.where(x == x, tl.where(size < 2.0**-6, subnormal, normal), 0x7F)
        tl.store(at, (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8), mask)
    else:
        tl.store(at, narrow(x, at.dtype.element_ty), mask)


@triton.jit
def load_entries(
    at: tl.tensor, mask: tl.tensor, TYPE: tl.constexpr, CONVERTS_FP8: tl.constexpr
) -> tl.tensor:
    entries = tl.load(at, mask, 0)
    if at.dtype.element_ty == tl.uint8:
        if CONVERTS_FP8:
            entries = entries.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # The sign lands in the top two bits. The second must be clear, except in a NaN.
            bits = entries.to(tl.int8, bitcast=True).to(tl.int16) << 7
            entries = (bits ^ (bits + 0x80) & 0x4000).to(tl.float16, bitcast=True) * 256.0
    return entries.to(TYPE)
