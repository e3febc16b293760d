"""Takes the blocks of GGUF's types apart into codes and scales, which keep their exact values."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from llm_engine.backends.quantized import Coding, Quantized

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def decode(kind: str, blocks: Tensor) -> Tensor | Quantized:
    """The matrix in `blocks`, which is uint8 [rows, blocks, bytes] of the named type."""
    if kind in _FLOATS:
        return blocks.flatten(1).view(_FLOATS[kind])
    coding, codes, scales, *others = _DECODERS[kind](blocks)
    rest = (part if part is None else part.flatten(1) for part in others)
    return Quantized.of_blocks(coding, codes.flatten(1), scales.flatten(1), *rest)


# Each gives the arguments of `Quantized.of_blocks`, with an axis for a row's blocks.
_Parts = tuple[Coding, Tensor, Tensor, *tuple[Tensor | None, ...]]


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[..., start : start + 2].contiguous().view(torch.float16)


def _fields(packed: Tensor, run: int, bits: int) -> Tensor:
    """Unpack runs of bytes. A run has `run` codes in its lowest bits, and then the next ones."""
    runs, mask = packed.unflatten(-1, (-1, run)), 2**bits - 1
    return torch.stack([runs >> shift & mask for shift in range(0, 8, bits)], -2).flatten(-3)


def _small_codes(blocks: Tensor, bits: int) -> Tensor:
    """The 32 codes at a block's end. Four bytes before their low halves have any fifth bits."""
    codes = _fields(blocks[..., -16:], 16, 4)
    return codes | _fields(blocks[..., -20:-16], 1, 1) << 4 if bits == 5 else codes


def _symmetric(coding: Coding, blocks: Tensor) -> _Parts:
    codes = _small_codes(blocks, coding.bits).view(torch.int8)
    return coding, codes.sub_(2 ** (coding.bits - 1)), _half(blocks, 0)


def _with_offset(bits: int, blocks: Tensor) -> _Parts:
    """Q4_1 and Q5_1 stand in for a few tensors of a file, so they have no coding of their own."""
    scales, offsets = (_half(blocks, start).expand(-1, -1, 2) for start in (0, 2))
    return Coding.MIXED, _small_codes(blocks, bits), scales, None, -offsets


def _with_minimums(coding: Coding, blocks: Tensor) -> _Parts:
    """Q4_K and Q5_K. Twelve bytes hold eight scales and eight minimums, of six bits each."""
    codes, rest = _fields(blocks[..., -128:], 32, 4), blocks[..., 12:16]
    if coding is Coding.Q5_K:
        codes |= _fields(blocks[..., 16:48], 32, 1) << 4
    scales, minimums = (
        torch.cat([first & 63, low | first >> 6 << 4], -1)
        for first, low in ((blocks[..., 4:8], rest & 15), (blocks[..., 8:12], rest >> 4))
    )
    return coding, codes, scales, _half(blocks, 0), minimums, _half(blocks, 2)


def _q6_k(blocks: Tensor) -> _Parts:
    codes = _fields(blocks[..., :128], 64, 4) | _fields(blocks[..., 128:192], 32, 2) << 4
    scales = blocks[..., 192:208].view(torch.int8)
    return Coding.Q6_K, codes.view(torch.int8).sub_(32), scales, _half(blocks, 208)


def _mxfp4(blocks: Tensor) -> _Parts:
    scales = torch.exp2(blocks[..., :1].double() - 127)
    return Coding.MXFP4, _small_codes(blocks, 4), scales


_DECODERS: dict[str, Callable[[Tensor], _Parts]] = {
    "Q8_0": lambda blocks: (Coding.Q8_0, blocks[..., 2:], _half(blocks, 0)),
    "Q4_0": partial(_symmetric, Coding.Q4_0),
    "Q5_0": partial(_symmetric, Coding.Q5_0),
    "Q4_1": partial(_with_offset, 4),
    "Q5_1": partial(_with_offset, 5),
    "Q4_K": partial(_with_minimums, Coding.Q4_K),
    "Q5_K": partial(_with_minimums, Coding.Q5_K),
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
