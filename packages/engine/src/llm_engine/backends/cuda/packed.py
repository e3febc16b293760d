"""Matrices as the Triton kernels take them. If one is gated, each gate is followed by its value.

Floats, and fp8 for FP8 tensor cores, lie row by row. A turn is 128 bytes of each.

Other quantized weights are decoded in registers, in turns of 16 words. A turn of all rows is
contiguous, so a tile is one run of memory. Four threads share a row: each reads four words at once,
and finds in the two halves of a word the neighbouring columns that it must hold in one register.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.cuda.alignment import aligned
from llm_engine.backends.cuda.driver import DeviceProperties, Driver
from llm_engine.backends.parameters import Activation, Matrix
from llm_engine.backends.quantized import Coding, Quantized

TURN_BYTES = 128  # of a row that is not decoded
WORDS = 16  # of a row that is, in a turn


@dataclass(frozen=True)
class PackedLayout:
    """The constants of a kernel that reads a `Packed`."""

    family: str  # "dense", "fp8" or "packed", as the table of tiles names them
    rows: int  # of one matrix
    inputs: int  # the columns that are read
    depth: int  # columns in a turn
    turns: int
    stride: int = 0  # between rows, unless they are decoded
    group: int = 0
    groups: int = 1  # enough for all the turns
    coding: str = ""  # of weights that are decoded
    run: int = 0  # neighbouring columns that a thread decodes: two for wgmma, and otherwise four

    @property
    def is_decoded(self) -> bool:
        return self.family == "packed"


@dataclass(frozen=True, kw_only=True)
class Packed(Matrix):
    """A matrix of floats, or a quantized one: (code - zero) * scale * factor.

    `weight` is [count * rows, stride], or to be decoded, int32 [count * turns, rows * 16].
    """

    form: PackedLayout
    factors: Tensor | None = None  # float32 [count * rows]
    # [count * groups, rows]: float32, or in the activations' format if the weights are decoded. A
    # row of one group needs only its factor.
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None

    @property
    def operands(self) -> tuple[Tensor | PackedLayout | None, ...]:
        return self.weight, self.factors, self.scales, self.zeros, self.form


@dataclass(frozen=True, kw_only=True)
class RouterMatrix(Packed):
    """A matrix whose products are float32."""


P = TypeVar("P", bound=Packed)


def pack_dense(
    kind: type[P],
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    device: torch.device,
    dtype: torch.dtype,
) -> P:
    *stack, rows, inputs = weight.shape
    depth, stored = TURN_BYTES // dtype.itemsize, _by_row(weight, activation, device, dtype)
    form = PackedLayout("dense", rows, inputs, depth, -(-inputs // depth), stored.stride(0))
    outputs = rows // 2 if activation.is_gated else rows
    own_bias = None if bias is None else bias.to(device, dtype, copy=True)
    return kind(stored, own_bias, activation, inputs, outputs, math.prod(stack), form=form)


def takes_fp8_cores(weight: Quantized, dtype: torch.dtype, chip: DeviceProperties) -> bool:
    """Whether the card can multiply by it in e4m3: a turn must have one scale for each row."""
    has_whole_turns = weight.scales.shape[-1] == 1 or weight.group % TURN_BYTES == 0
    is_plain = weight.coding is Coding.FP8 and weight.order is None and has_whole_turns
    return (
        is_plain and weight.rounds_to_fp8 and dtype != torch.float32 and chip.capability >= (8, 9)
    )


def pack_fp8(
    weight: Quantized,
    bias: Tensor | None,
    activation: Activation,
    device: torch.device,
    dtype: torch.dtype,
) -> Packed:
    *stack, rows, inputs = weight.shape
    codes = _by_row(weight.codes[..., :inputs], activation, device, torch.int8)
    scales, turns = _paired(weight.scales.to(device), activation), -(-inputs // TURN_BYTES)
    groups = scales.shape[-1]
    scales = scales.transpose(1, 2).clone(memory_format=torch.contiguous_format).view(-1, rows)
    return Packed(
        codes.view(torch.float8_e4m3fn),
        None if bias is None else bias.to(device, dtype, copy=True),
        activation,
        inputs,
        rows // 2 if activation.is_gated else rows,
        math.prod(stack),
        form=PackedLayout(
            "fp8", rows, inputs, TURN_BYTES, turns, codes.stride(0), weight.group, groups
        ),
        factors=scales.flatten() if groups == 1 else None,
        scales=None if groups == 1 else scales,
    )


def pack_codes(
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
    form = PackedLayout(
        "packed", rows, inputs, depth, turns, 0, weight.group, groups, weight.coding.value, run
    )

    def paired(tensor: Tensor) -> Tensor:
        return _paired(tensor.to(device), activation)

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


def _paired(tensor: Tensor, activation: Activation) -> Tensor:
    """Returns it as [count, rows, columns], with each gate beside its value."""
    return _halves(tensor, activation).flatten(1, 2)


def _halves(tensor: Tensor, activation: Activation) -> Tensor:
    """Views it as [count, outputs, gate or value, columns]."""
    rows, columns = tensor.shape[-2:]
    halves = 2 if activation.is_gated else 1
    return tensor.reshape(-1, halves, rows // halves, columns).transpose(1, 2)


def _by_row(
    weight: Tensor, activation: Activation, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Returns [count * rows, columns], with zeros that align the rows."""
    halves, columns = _halves(weight, activation), weight.shape[-1]
    stored = torch.zeros((*halves.shape[:-1], aligned(columns)), dtype=dtype, device=device)
    for into, given in zip(stored, halves, strict=True):  # one at a time, to need little besides
        into[..., :columns].copy_(given.to(device))
    return stored.flatten(0, 2)
