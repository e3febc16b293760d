"""Quantizes weights as they are loaded, each to its nearest code."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.quantized import BLOCK, E2M1, Coding, Quantized

_SLICE_ELEMENTS = {"cpu": 2**18}  # on a CPU, every pass over a slice stays in the cache


class OnlineQuantizer(ABC):
    """Rounds weights to the nearest code as they load, for one value of --quantization."""

    coding: ClassVar[Coding]
    bits: ClassVar[float]  # for each weight, scales included

    @abstractmethod
    def round(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The codes, scales and any zeros of float32 rows that are whole blocks long.

        The rows are left as they are.
        """

    @property
    def for_tables(self) -> "OnlineQuantizer":
        """The quantizer for the embedding and the output head."""
        return self

    def for_module(self, name: str) -> "OnlineQuantizer":
        return self

    def __call__(self, weight: Tensor, device: torch.device) -> Quantized:
        inputs, most = weight.shape[-1], _SLICE_ELEMENTS.get(device.type, 2**24)
        parts = [
            self.round(in_whole_blocks(rows.to(device).float()))
            for rows in weight.reshape(-1, inputs).split(max(1, most // inputs))
        ]
        joined = (torch.cat(p).view(*weight.shape[:-1], -1) for p in zip(*parts, strict=True))
        return self.assemble(inputs, *joined)

    def assemble(self, inputs: int, codes: Tensor, scales: Tensor, *zeros: Tensor) -> Quantized:
        """The weight of what `round` gave."""
        return Quantized(self.coding, codes, scales, zeros[0] if zeros else None, inputs)


class Int8Quantizer(OnlineQuantizer):
    """Rounds to 8-bit integers, with a scale for each output."""

    coding, bits = Coding.INT8, 8

    def round(self, rows: Tensor) -> tuple[Tensor, ...]:
        scales = rows.abs().amax(1, keepdim=True) / 127
        return _over(rows, scales).round_().to(torch.int8), scales


class Fp8Quantizer(OnlineQuantizer):
    """Rounds to e4m3 floats, with a scale for each output."""

    coding, bits = Coding.FP8, 8

    def round(self, rows: Tensor) -> tuple[Tensor, ...]:
        scales = rows.abs().amax(1, keepdim=True) / 448
        return _over(rows, scales).to(torch.float8_e4m3fn).view(torch.int8), scales


class Int4Quantizer(OnlineQuantizer):
    """Rounds to 4-bit integers, with a scale and a zero for each 32 weights."""

    coding, bits = Coding.INT4, 4.75

    @property
    def for_tables(self) -> OnlineQuantizer:
        return Int8Quantizer()

    def round(self, rows: Tensor) -> tuple[Tensor, ...]:
        groups = rows.unflatten(1, (-1, BLOCK))
        # Far faster than aminmax, as clamping to numbers is than clamping to tensors.
        low = groups.amin(2, keepdim=True).clamp_(max=0)
        high = groups.amax(2, keepdim=True).clamp_(min=0)
        steps = (high - low) / 15
        zeros = (-8 - _over(low, steps)).round_()
        levels = _over(groups, steps).round_().add_(zeros).clamp_(-8, 7)
        codes = levels.to(torch.int8).flatten(1)
        levels.sub_(zeros)
        # The scales that fit these levels best, in as many bits as every backend keeps exactly.
        scales = _over((levels * groups).sum(2), levels.square_().sum(2)).bfloat16().float()
        return codes, scales, zeros[..., 0].to(torch.int8)


class Mxfp4Quantizer(OnlineQuantizer):
    """Rounds to E2M1, with the least power of two for each 32 weights that clips none."""

    coding, bits = Coding.MXFP4, 4.25

    def round(self, rows: Tensor) -> tuple[Tensor, ...]:
        groups = rows.unflatten(1, (-1, self.coding.group))
        scales = (groups.abs().amax(2) / 6).log2_().ceil_().clamp_(min=-126).exp2_()
        return _e2m1(groups / scales[..., None]), scales

    def assemble(self, inputs: int, codes: Tensor, scales: Tensor, *more: Tensor) -> Quantized:
        return Quantized.of_blocks(self.coding, codes, scales, *more).cut(range(inputs))


class Nvfp4Quantizer(Mxfp4Quantizer):
    """Rounds to E2M1, with an e4m3 scale for each 16 weights, under one for each output."""

    coding, bits = Coding.NVFP4, 4.5

    def round(self, rows: Tensor) -> tuple[Tensor, ...]:
        groups = rows.unflatten(1, (-1, self.coding.group))
        steps = groups.abs().amax(2) / 6
        factors = steps.amax(1, keepdim=True) / 448
        scales = _over(steps, factors).to(torch.float8_e4m3fn).float()
        return _e2m1(_over(groups, (scales * factors)[..., None])), scales, factors


def _e2m1(groups: Tensor) -> Tensor:
    sizes = torch.tensor(E2M1[:8], device=groups.device)
    codes = torch.bucketize(groups.abs(), (sizes[1:] + sizes[:-1]) / 2, out_int32=True)
    return codes.to(torch.int8).add_(groups < 0, alpha=8).flatten(1)


def in_whole_blocks(x: Tensor) -> Tensor:
    """`x` with zeros that fill up the last block of each row. It is copied only if it needs any."""
    spare = -x.shape[-1] % BLOCK
    return functional.pad(x, (0, spare)) if spare else x


def _over(values: Tensor, scales: Tensor) -> Tensor:
    return values / scales.where(scales != 0, 1)


ONLINE_QUANTIZERS: dict[str, OnlineQuantizer] = {
    "int8": Int8Quantizer(),
    "int4": Int4Quantizer(),
    "fp8": Fp8Quantizer(),
}
# FP4 loses too much without training or calibration, so it only stands in for published weights.
QUANTIZERS = ONLINE_QUANTIZERS | {"mxfp4": Mxfp4Quantizer(), "nvfp4": Nvfp4Quantizer()}
