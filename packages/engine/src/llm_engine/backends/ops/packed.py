"""The quantized matrices that references take, which are widened anew for each use."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llm_engine.backends.parameters import Activation, Matrix
from llm_engine.backends.quantized import Coding, Quantized


@dataclass(frozen=True, kw_only=True)
class _Packed(Matrix):
    """A quantized matrix. `weight` has the codes; those of 4 bits are two to a byte."""

    stored: Quantized  # with `weight` for its codes

    @property
    def nbytes(self) -> int:
        others = (t for t in self.stored.tensors.values() if t is not self.weight)
        return super().nbytes + sum(tensor.nbytes for tensor in others)


def pack_quantized(
    weight: Quantized, bias: Tensor | None, activation: Activation, device: torch.device
) -> Matrix:
    stored, (*stack, outputs, inputs) = weight.map(lambda t: t.to(device)), weight.shape
    codes = stored.codes
    if weight.coding.bits == 4:
        codes = codes[..., ::2] & 15 | codes[..., 1::2] << 4
    order = None if weight.order is None else weight.order.to(device)
    return _Packed(
        codes,
        None if bias is None else bias.to(device, torch.float32, copy=True),
        activation,
        inputs,
        outputs // 2 if activation.is_gated else outputs,
        math.prod(stack),
        stored=replace(stored, codes=codes, order=order),
    )


def weight_of(matrix: Matrix, part: Tensor | int | slice = slice(None)) -> Tensor:
    """Returns the weight in float32, or this `part` of its first dimension."""
    if not isinstance(matrix, _Packed):
        return matrix.weight[part].float()
    kept = matrix.stored[part]
    if kept.coding.bits == 4:
        codes = torch.stack([kept.codes << 4 >> 4, kept.codes >> 4], dim=-1).flatten(-2)
        is_signed = kept.coding in (Coding.INT4, Coding.Q4_0)
        kept = replace(kept, codes=codes if is_signed else codes & 15)
    return kept.widened()
