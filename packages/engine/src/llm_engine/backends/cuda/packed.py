"""Quantized matrices, laid out as the tensor cores take them.

The kernels go through a row in turns of 16 words. A turn of all rows is contiguous, so a tile is
one run of memory. Four threads share a row: each reads four words at once, and finds in the two
halves of a word the neighbouring columns that it must hold in one register.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.cuda.driver import Driver
from llm_engine.backends.parameters import Activation, Matrix
from llm_engine.backends.quantized import Coding, Quantized

WORDS = 16  # of a row, in a turn


@dataclass(frozen=True)
class PackedLayout:
    """The constants of a kernel that reads a `Packed`."""

    coding: str
    rows: int  # of one matrix; if it is gated, each gate is followed by its value
    inputs: int  # the columns that are read
    depth: int  # columns in a turn
    turns: int
    group: int
    groups: int  # enough for all the turns
    run: int  # neighbouring columns that a thread holds: two for wgmma, and otherwise four


@dataclass(frozen=True, kw_only=True)
class Packed(Matrix):
    """A quantized matrix: (code - zero) * scale * factor.

    `weight` has the codes: int32 [count * turns, rows * 16].
    """

    form: PackedLayout
    factors: Tensor  # float32 [count * rows]
    # [count * groups, rows], in the activations' format. A row of one group needs only its factor.
    scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None

    @property
    def operands(self) -> tuple[Tensor | PackedLayout | None, ...]:
        return self.weight, self.factors, self.scales, self.zeros, self.form


@dataclass(frozen=True)
class RouterMatrix(Matrix):
    """A matrix whose products are float32."""


def pack_quantized(
    weight: Quantized,
    bias: Tensor | None,
    activation: Activation,
    dtype: torch.dtype,
    driver: Driver,
) -> Packed:
    *stack, rows, columns = weight.codes.shape
    count, halves = math.prod(stack), 2 if activation.is_gated else 1
    depth = WORDS * (8 if weight.coding is Coding.INT4 else 4)
    turns, order = -(-columns // depth), weight.order
    groups = -(-turns * depth // weight.group)
    inputs = weight.inputs if order is None else columns
    device, run = driver.device, 2 if driver.chip.capability[0] == 9 else 4
    form = PackedLayout(weight.coding.value, rows, inputs, depth, turns, weight.group, groups, run)

    def paired(tensor: Tensor) -> Tensor:
        """Returns it on the device as [count, rows, columns], with each gate beside its value."""
        parts = tensor.to(device).reshape(-1, halves, rows // halves, tensor.shape[-1])
        return parts.transpose(1, 2).flatten(1, 2)

    def by_group(tensor: Tensor) -> Tensor:
        padded = functional.pad(tensor.to(dtype), (0, groups - tensor.shape[-1]))
        return padded.transpose(1, 2).contiguous().view(-1, rows)

    scales, order = paired(weight.scales), None if order is None else order.to(device)
    is_grouped = scales.shape[-1] > 1
    factors = _power_above(scales) if is_grouped else scales.clone()
    words = torch.empty((count, turns, rows * WORDS), dtype=torch.int32, device=device)
    matrices = zip(weight.codes.reshape(count, rows, columns), words, factors, strict=True)
    for given, into, own_factors in matrices:  # one at a time, to need little memory besides
        codes = paired(given)[0]
        into.copy_(_words(codes, form))
        if weight.coding is Coding.FP8:  # the kernels would take a NaN for 480
            is_nan = codes[:, :inputs] & 127 == 127
            is_nan = is_nan if order is None else is_nan & (order >= 0)
            own_factors.masked_fill_(is_nan.any(1, keepdim=True), torch.nan)
    return Packed(
        words.flatten(0, 1),
        None if bias is None else bias.to(device, dtype, copy=True),
        activation,
        weight.inputs,
        rows // halves,
        count,
        form=form,
        factors=factors.flatten(),
        scales=by_group(scales / factors) if is_grouped else None,
        zeros=None if weight.zeros is None else by_group(paired(weight.zeros)),
        order=order,
    )


def _power_above(scales: Tensor) -> Tensor:
    """Returns the power of two above each row's scales.

    Scales divided by it keep their digits, and are within the range of fp16.
    """
    exponents = scales.abs().amax(-1, keepdim=True).view(torch.int32) >> 23
    return ((exponents + 1).clamp(max=254) << 23).view(torch.float32)


def _words(codes: Tensor, form: PackedLayout) -> Tensor:
    codes = functional.pad(codes, (0, form.turns * form.depth - codes.shape[1]))
    # From [row, turn, word, run, thread, pair, half] to [turn, row, thread, word, half, field].
    columns = codes.reshape(form.rows, form.turns, 4, -1, 4, form.run // 2, 2)
    fields = columns.permute(1, 0, 4, 2, 6, 3, 5).flatten(-2)
    if form.coding == Coding.INT4.value:
        fields = fields[..., ::2] & 15 | fields[..., 1::2] << 4
    return fields.contiguous().view(form.turns, -1).view(torch.int32)
