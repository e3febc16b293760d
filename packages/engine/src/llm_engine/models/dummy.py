"""Random weights of a model's shapes, so that a benchmark needs only its config.json."""

import math
import zlib

import torch
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.backends.registry import create_backend
from llm_engine.models.tensors import TensorSource
from llm_proto.settings import EngineSettings

_MOST_MADE = 2**31  # elements of a tensor that is made whole for the sake of a part


class DummyCheckpoint(TensorSource):
    """A checkpoint of random tensors, each seeded by its name and made on the device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        # Zeros would flatter a device: it draws less power on them, and runs faster.
        middle = 1 if len(shape) == 1 and name.endswith("weight") else 0
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(middle - 0.03, middle + 0.03, generator=generator)

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if math.prod(shape) > _MOST_MADE:
            return self.read(f"{part} of {name}", _shape_of(part, shape))
        return self.read(name, shape)[part].contiguous()

    def read_number(self, name: str) -> float:
        return 0.9  # a factor of 1 would be skipped

    def finish(self) -> bytes:
        return f"dummy on {self._device.type}".encode()


class CountingCheckpoint(DummyCheckpoint):
    """Gives tensors that have no memory, and counts the elements that were asked for."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"), torch.float32)
        self.elements = 0

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.elements += math.prod(shape)
        return torch.empty(shape, dtype=self._dtype, device="meta")

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        return self.read(name, _shape_of(part, shape))


def _shape_of(part: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(torch.empty(shape, device="meta")[part].shape)


def meta_backend() -> Backend:
    """A backend with no memory, for layers that are built from a `CountingCheckpoint`."""
    return create_backend(EngineSettings(backend="reference", device="meta"), torch.float32)
