"""Calibrated weights as named tensors, and a checkpoint that gives them in place of its own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llm_engine.backends.quantized import BLOCK, Coding, Quantized
from llm_engine.layers.sharding import as_slice
from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.tensors import TensorSource


def stored_form(weight: Quantized, modules: dict[str, int]) -> dict[str, Tensor]:
    """The tensors of a matrix that is made of these modules, with so many rows each."""
    assert weight.zeros is not None
    nibbles = (weight.codes + 8).view(torch.uint8)
    whole = {
        "codes": nibbles[:, ::2] | nibbles[:, 1::2] << 4,
        "scales": weight.scales.bfloat16(),
        "zeros": weight.zeros,
    }
    return {
        f"{module}.{name}": rows.clone(memory_format=torch.contiguous_format)
        for name, tensor in whole.items()
        for module, rows in zip(modules, tensor.split(list(modules.values())), strict=True)
    }


class CalibratedCheckpoint(TensorSource):
    """A checkpoint, some of whose modules have been rounded ahead. A rank reads its part of them.

    `digest` is of those. The original still sees each of them read, for its own digest.
    """

    def __init__(self, original: Checkpoint, tensors: Mapping[str, Tensor], digest: bytes) -> None:
        self._original, self._tensors, self.digest = original, tensors, digest

    def __contains__(self, name: str) -> bool:
        return name in self._original

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._original.read(name, shape)

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        return self._original.read_part(name, shape, part)

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._original.stored_shape(name)

    def read_quantized(
        self, module: str, shape: tuple[int, int], rows: range, columns: range
    ) -> Quantized | None:
        rounded = len(self._tensors.get(f"{module}.codes", ()))  # its last rows may be spared
        if rows.start >= rounded:
            return None
        name, part = f"{module}.weight", () if rounded == shape[0] else (slice(rounded),)
        self.read_part(name, self._original.shape(name), part)
        pairs, scales, zeros = (
            self._tensors[f"{module}.{name}"][as_slice(rows)]
            for name in ("codes", "scales", "zeros")
        )
        codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1).view(torch.int8).sub_(8)
        groups = torch.arange(columns.start, columns.stop) // BLOCK
        return Quantized.of(Coding.INT4, codes[:, as_slice(columns)], scales, zeros, groups)
