"""Arranges codes as the words that `kernels/codes.py` decodes in registers, a turn at a time.

A turn of all rows is contiguous, so a tile is one run of memory. Four threads share a row: each
reads four words at once, and finds in the two halves of a word the neighbouring columns that it
must hold in one register. The fifth and sixth bits of a turn's codes follow all their first four.
"""

import torch
from torch import Tensor
from torch.nn import functional

WORDS = 16  # of a row in a turn, besides any for fifth and sixth bits
# Where each of a half's four E2M1 codes has its sign, and its other three bits. The first is as
# bf16 has them, and the second one shift from that.
E2M1_SIGNS, E2M1_SIZES = (15, 12, 14, 13), (6, 3, 9, 0)
# A scale of E2M1 codes is a byte, with five bits of exponent and three of fraction. It stands for
# 1.fraction * 2 ** (exponent - 29), where the exponent is from 1 to 30.
_E2M1_BIAS = 29


def depth_of(bits: int) -> int:
    """Returns the columns in a turn."""
    return WORDS * (4 if bits == 8 else 8)


def integer_words(codes: Tensor, bits: int, run: int) -> Tensor:
    """Returns int32 [turns, rows * words] for the low `bits` of [rows, columns] bytes."""
    fields = _fields(codes, bits, run)
    if bits == 8:
        return _as_words(fields)
    planes = [fields]
    if more := bits - 4:  # those of neighbouring words share the nibbles of one
        high = (fields >> 4 & 2**more - 1).unflatten(3, (more, -1))
        shifts = torch.arange(0, 4, more, dtype=torch.int8, device=codes.device)
        planes.append((high << shifts[:, None, None]).sum(4, dtype=torch.int8))
    return torch.cat([_as_words(p[..., ::2] & 15 | p[..., 1::2] << 4) for p in planes], dim=1)


def e2m1_words(codes: Tensor, scales: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """Returns int32 [turns, rows * 16] of the codes, and [words, rows] of the scales.

    `scales` are below 4, with at most four digits. The codes take over their signs, and become
    zeros where a scale is too small to keep.
    """
    levels = (scales.abs().view(torch.int32) >> 20) - (127 - _E2M1_BIAS << 3)
    groups = codes.unflatten(1, (scales.shape[1], -1))
    signs = (scales < 0).to(torch.int8) << 3
    signed = ((groups ^ signs[..., None]) * (levels >= 8)[..., None]).flatten(1)
    fields = _fields(signed, 4, run).short()
    halves = sum(
        (field >> 3) << sign | (field & 7) << size
        for field, sign, size in zip(fields.unbind(-1), E2M1_SIGNS, E2M1_SIZES, strict=True)
    )
    assert isinstance(halves, Tensor)
    spare = -codes.shape[1] % depth_of(4) // groups.shape[2]
    quads = functional.pad(levels.clamp(min=8).to(torch.uint8), (0, spare)).unflatten(1, (-1, 2, 2))
    return _as_words(halves), _as_words(quads.mT).T


def _fields(codes: Tensor, bits: int, run: int) -> Tensor:
    """From [row, turn, word, run, thread, pair, half] to [turn, row, thread, word, half, field]."""
    depth = depth_of(bits)
    codes = functional.pad(codes, (0, -codes.shape[1] % depth))
    columns = codes.reshape(len(codes), codes.shape[1] // depth, 4, -1, 4, run // 2, 2)
    return columns.permute(1, 0, 4, 2, 6, 3, 5).flatten(-2)


def _as_words(parts: Tensor) -> Tensor:
    return parts.contiguous().view(len(parts), -1).view(torch.int32)
