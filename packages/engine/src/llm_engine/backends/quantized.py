"""Quantized weights, in the one form that every format is brought to and every backend packs."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from llm_proto.errors import SetupError

BLOCK = 32  # columns; a row is a whole number of these, and so is any group but one of 16
SUPER_BLOCK = 256  # columns that share the second level of scales in GGUF's K types
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

_BY_ROW = "codes", "scales", "zeros", "minimums", "super_scales", "super_minimums"


class Coding(Enum):
    """The number format of a quantized weight's codes.

    A block format also fixes its group, and the values that its scales can have, so that a backend
    can store them in few bits. It has no zeros.
    """

    INT8 = "int8"
    INT4 = "int4"  # from -8 to 7
    FP8 = "fp8"  # the bits of float8_e4m3fn
    MXFP4 = "mxfp4"  # from 0 to 15, a place in E2M1. Scales are powers of two from 2**-127 on
    NVFP4 = "nvfp4"  # likewise, in groups of 16. Scales are e4m3, and each row has a super-scale
    Q8_0 = "q8_0"  # from -128 to 127. Scales are fp16, as in the next two
    Q4_0 = "q4_0"  # from -8 to 7
    Q5_0 = "q5_0"  # from -16 to 15
    Q4_K = "q4_k"  # from 0 to 15. Scales and minimums are from 0 to 63, under fp16 super-scales
    Q5_K = "q5_k"  # from 0 to 31; otherwise the same
    Q6_K = "q6_k"  # from -32 to 31, in groups of 16. Scales are int8, under fp16 super-scales
    MIXED = "mixed"  # rows of several Q types: int8 in groups of 16, with any scales and minimums

    @property
    def bits(self) -> int:
        """Of a code."""
        return 8 if self is Coding.MIXED else int(next(filter(str.isdigit, self.value)))

    @property
    def is_block_format(self) -> bool:
        return self not in (Coding.INT8, Coding.INT4, Coding.FP8)

    @property
    def is_e2m1(self) -> bool:
        return self in (Coding.MXFP4, Coding.NVFP4)

    @property
    def is_gguf(self) -> bool:
        return self.is_block_format and not self.is_e2m1

    @property
    def group(self) -> int:
        """The columns that share a scale in a block format."""
        return 16 if self in (Coding.NVFP4, Coding.Q6_K, Coding.MIXED) else BLOCK


@dataclass(frozen=True)
class Quantized:
    """A quantized weight: (code - zero) * (scale * super-scale) - minimum * super-minimum.

    A group is some columns of a row, with a zero, a scale and a minimum. A super-group is some
    groups, with a super-scale and a super-minimum. Column i multiplies input i, or input
    `order[i]`. A column that has no input must add nothing.
    """

    coding: Coding
    codes: Tensor  # int8 [..., outputs, groups * group]: a byte each, until a backend packs them
    scales: Tensor  # float32 [..., outputs, groups]
    zeros: Tensor | None  # int8, like `scales`; never for FP8
    inputs: int
    order: Tensor | None = None  # int32 [columns], with -1 for no input; never for a stack
    rounds_to_fp8: bool = True  # whether FP8 tensor cores may round its inputs to e4m3
    minimums: Tensor | None = None  # float32, like `scales`
    super_scales: Tensor | None = None  # float32 [..., outputs, super-groups]
    super_minimums: Tensor | None = None
    super_group: int = 0  # columns, in whole blocks. A row's last super-group may have fewer
    parts: tuple["Quantized", ...] = ()  # of MIXED: the same rows as they were, if that is known

    @classmethod
    def of_blocks(
        cls,
        coding: Coding,
        codes: Tensor,
        scales: Tensor,
        super_scales: Tensor | None = None,
        minimums: Tensor | None = None,
        super_minimums: Tensor | None = None,
    ) -> "Quantized":
        """Builds one in a block format, from whole groups and super-groups. See also `cut`.

        NVFP4's `super_scales` may be one number for all rows.
        """
        inputs, super_group = codes.shape[-1], 0
        if inputs % BLOCK:
            codes, scales = functional.pad(codes, (0, BLOCK // 2)), functional.pad(scales, (0, 1))
        if super_scales is not None:
            if coding is Coding.NVFP4:
                super_scales = super_scales.expand(*codes.shape[:-1], 1)
            super_group = codes.shape[-1] // super_scales.shape[-1]
        whole = cls(coding, codes.view(torch.int8), scales, None, inputs, super_group=super_group)
        return replace(
            whole, minimums=minimums, super_scales=super_scales, super_minimums=super_minimums
        ).map(lambda t: (t if t is whole.codes else t.float()).contiguous())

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
        return self.coding, self.group, self.super_group, _order_of(self)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Its fields that have a row for each output, by name."""
        return {name: t for name in _BY_ROW if (t := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """Applies a change, such as a choice of rows, to each of `tensors`."""
        changed = {name: change(tensor) for name, tensor in self.tensors.items()}
        return replace(self, parts=(), **changed)  # type: ignore[arg-type]

    def __getitem__(self, rows: Tensor | slice | int) -> "Quantized":
        return self.map(lambda tensor: tensor[rows])

    def cut(self, columns: range) -> "Quantized":
        """Keeps these inputs of a weight from `of_blocks`, as a rank does."""
        if len(columns) == self.inputs:
            return self
        start, stop = columns.start // BLOCK * BLOCK, -(-columns.stop // BLOCK) * BLOCK
        size = stop - start if self.coding is Coding.NVFP4 else math.gcd(start, self.super_group)
        kept = {}
        for name, tensor in self.tensors.items():
            if name.startswith("super"):
                kept[name] = tensor[..., torch.arange(start, stop, size) // self.super_group]
            else:
                step = self.codes.shape[-1] // tensor.shape[-1]
                kept[name] = tensor[..., start // step : stop // step].contiguous()
        order = None
        if start < columns.start:
            order = torch.arange(start - columns.start, stop - columns.start, dtype=torch.int32)
            order[(order < 0) | (order >= len(columns))] = -1
        whole = replace(self, inputs=len(columns), order=order)
        return replace(whole, super_group=self.super_group and size, **kept)  # type: ignore[arg-type]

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
        return self.map(lambda tensor: tensor.unflatten(0, (count, -1)))

    def group_scales(self) -> Tensor:
        """Returns each group's scale times its super-scale. In GGUF's types that is exact."""
        return self._times(self.scales, self.super_scales)

    def group_minimums(self) -> Tensor | None:
        """Returns what is subtracted from the weights of each group."""
        return None if self.minimums is None else self._times(self.minimums, self.super_minimums)

    def widened(self) -> Tensor:
        """Returns the weight in float32."""
        codes = self.codes.view(torch.float8_e4m3fn) if self.coding is Coding.FP8 else self.codes
        if self.coding.is_e2m1:
            codes = torch.tensor(E2M1, device=codes.device)[codes.int()]
        values: Tensor = codes.float().unflatten(-1, (-1, self.group))
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values *= self.group_scales()[..., None]
        if (minimums := self.group_minimums()) is not None:
            values -= minimums[..., None]
        if self.order is None:
            return values.flatten(-2)[..., : self.inputs]
        return values.flatten(-2)[..., self.order.argsort()[-self.inputs :]]

    def as_mixed(self) -> "Quantized":
        """Returns the same weight, which is of a Q type, in the coding that can hold them all."""
        scales, minimums = self.group_scales(), self.group_minimums()
        minimums = torch.zeros_like(scales) if minimums is None else minimums
        scales, minimums = (
            t.repeat_interleave(self.group // Coding.MIXED.group, -1) for t in (scales, minimums)
        )
        whole = Quantized(Coding.MIXED, self.codes, scales, None, self.inputs, self.order)
        return replace(whole, minimums=minimums, rounds_to_fp8=self.rounds_to_fp8)

    def _times(self, values: Tensor, supers: Tensor | None) -> Tensor:
        if supers is None:
            return values
        each = supers.repeat_interleave(self.super_group // self.group, -1)
        return values * each[..., : values.shape[-1]]


def concatenate(parts: Sequence[Quantized]) -> Quantized | None:
    """Joins the rows of all parts. Returns None if they are not quantized alike.

    GGUF's types may differ, as q, k and v do in most files. The result is then MIXED.
    """
    if len({part.form for part in parts}) == 1:
        return parts[0] if len(parts) == 1 else _joined(parts)
    if not all(part.coding.is_gguf for part in parts) or len(set(map(_order_of, parts))) > 1:
        return None
    runs = tuple(_joined(list(alike)) for _, alike in groupby(parts, lambda part: part.form))
    return replace(_joined([run.as_mixed() for run in runs]), parts=runs)


def _joined(parts: Sequence[Quantized]) -> Quantized:
    if any(part.zeros is not None for part in parts):
        none = (torch.zeros_like(part.scales, dtype=torch.int8) for part in parts)
        parts = [
            replace(part, zeros=zeros) if part.zeros is None else part
            for part, zeros in zip(parts, none, strict=True)
        ]
    joined = {name: torch.cat([p.tensors[name] for p in parts]) for name in parts[0].tensors}
    rounds = all(part.rounds_to_fp8 for part in parts)
    return replace(parts[0], rounds_to_fp8=rounds, parts=(), **joined)  # type: ignore[arg-type]


def _order_of(weight: Quantized) -> tuple[int, ...] | None:
    return None if weight.order is None else tuple(weight.order.tolist())
