"""The quantized matrices that references take, which are widened anew for each use."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from llm_engine.backends.parameters import Activation, Matrix
from llm_engine.backends.quantized import Coding, Quantized


@dataclass(frozen=True, kw_only=True)
class _Packed(Matrix):
    """A quantized matrix. `weight` has the codes; those of 4 bits are two to a byte."""

    coding: Coding
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None


def pack_quantized(
    weight: Quantized, bias: Tensor | None, activation: Activation, device: torch.device
) -> Matrix:
    codes, (*stack, outputs, inputs) = weight.codes.to(device), weight.shape
    if weight.coding is Coding.INT4:
        codes = codes[..., ::2] & 15 | codes[..., 1::2] << 4
    return _Packed(
        codes,
        None if bias is None else bias.to(device, torch.float32, copy=True),
        activation,
        inputs,
        outputs // 2 if activation.is_gated else outputs,
        math.prod(stack),
        coding=weight.coding,
        scales=weight.scales.to(device),
        zeros=None if weight.zeros is None else weight.zeros.to(device),
        order=None if weight.order is None else weight.order.to(device),
    )


def weight_of(matrix: Matrix, part: Tensor | int | slice = slice(None)) -> Tensor:
    """Returns the weight in float32, or this `part` of its first dimension."""
    codes = matrix.weight[part]
    if not isinstance(matrix, _Packed):
        return codes.float()
    if matrix.coding is Coding.INT4:
        codes = torch.stack([codes << 4 >> 4, codes >> 4], dim=-1).flatten(-2)
    zeros = None if matrix.zeros is None else matrix.zeros[part]
    whole = Quantized(matrix.coding, codes, matrix.scales[part], zeros, matrix.inputs, matrix.order)
    return whole.widened()
