"""Quantized weights, in the one form that every format is brought to and every backend packs."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor
from torch.nn import functional

from llm_proto.errors import SetupError

BLOCK = 32  # columns; every group is a whole number of these


class Coding(Enum):
    """The number format of a quantized weight's codes."""

    INT8 = "int8"
    INT4 = "int4"  # from -8 to 7
    FP8 = "fp8"  # the bits of float8_e4m3fn


@dataclass(frozen=True)
class Quantized:
    """A quantized weight: (code - zero) * scale, with a zero and a scale for each group.

    A group is some columns of a row. Column i multiplies input i, or input `order[i]`. A column
    that has no input must add nothing.
    """

    coding: Coding
    codes: Tensor  # int8 [..., outputs, groups * group]: a byte each, until a backend packs them
    scales: Tensor  # float32 [..., outputs, groups]
    zeros: Tensor | None  # int8, like `scales`; never for FP8
    inputs: int
    order: Tensor | None = None  # int32 [columns], with -1 for no input; never for a stack
    rounds_to_fp8: bool = True  # whether FP8 tensor cores may round its inputs to e4m3

    @classmethod
    def of(
        cls, coding: Coding, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor
    ) -> "Quantized":
        """Builds one from a column for each input, whose group is `groups[input]`, in any order."""
        inputs, order = len(groups), None
        used, places, counts = groups.cpu().long().unique(return_inverse=True, return_counts=True)
        widths = -(-counts // BLOCK) * BLOCK
        if (places.diff() >= 0).all() and (widths == counts)[:-1].all():
            codes = functional.pad(codes, (0, -inputs % BLOCK))
        else:
            order = torch.full((int(widths.sum()),), -1, dtype=torch.int32)
            gaps = (widths - counts).cumsum(0) - (widths - counts)
            order[torch.arange(inputs) + gaps.repeat_interleave(counts)] = places.argsort(
                stable=True
            ).int()
            codes = codes.gather(-1, order.clamp(min=0).long().expand(*codes.shape[:-1], -1))
        kept = used.repeat_interleave(widths // math.gcd(*widths.tolist()))
        zeros = zeros[..., kept].contiguous() if zeros is not None and zeros.any() else None
        scales = scales[..., kept].float().contiguous()
        return cls(coding, codes.contiguous(), scales, zeros, inputs, order)

    @property
    def group(self) -> int:
        return self.codes.shape[-1] // self.scales.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that it stands for."""
        return *self.codes.shape[:-1], self.inputs

    @property
    def form(self) -> Hashable:
        """What the weights that are joined into one must have in common."""
        return self.coding, self.group, None if self.order is None else tuple(self.order.tolist())

    def __getitem__(self, rows: Tensor) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def check_stackable(self) -> None:
        if self.order is not None:
            raise SetupError(
                "Experts cannot be quantized with act-order, or in groups that are not multiples "
                f"of {BLOCK} inputs on each rank. Use a checkpoint without act-order, or keep "
                "experts whole with --enable-expert-parallel."
            )

    def stacked(self, count: int) -> "Quantized":
        """Splits its rows into a stack of so many matrices."""
        self.check_stackable()
        codes, scales, zeros = (
            t if t is None else t.unflatten(0, (count, -1))
            for t in (self.codes, self.scales, self.zeros)
        )
        return replace(self, codes=codes, scales=scales, zeros=zeros)  # type: ignore[arg-type]

    def widened(self) -> Tensor:
        """Returns the weight in float32."""
        is_float = self.coding is Coding.FP8
        codes = self.codes.view(torch.float8_e4m3fn) if is_float else self.codes
        values: Tensor = codes.float().unflatten(-1, (-1, self.group))
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values = values.mul_(self.scales[..., None]).flatten(-2)
        if self.order is None:
            return values[..., : self.inputs]
        return values[..., self.order.argsort()[-self.inputs :]]


def concatenate(parts: Sequence[Quantized]) -> Quantized | None:
    """Joins the rows of all parts. Returns None if they are not quantized alike."""
    if len({part.form for part in parts}) > 1:
        return None
    zeros = None
    if any(part.zeros is not None for part in parts):
        none = [torch.zeros_like(part.scales, dtype=torch.int8) for part in parts]
        zeros = torch.cat(
            [z if p.zeros is None else p.zeros for p, z in zip(parts, none, strict=True)]
        )
    codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts])
    rounds = all(part.rounds_to_fp8 for part in parts)
    return replace(parts[0], codes=codes, scales=scales, zeros=zeros, rounds_to_fp8=rounds)
