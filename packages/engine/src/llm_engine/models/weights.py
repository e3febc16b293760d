"""Builds layers from a checkpoint's tensors."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from llm_engine.backends.contract import Activation, Backend, Norm
from llm_engine.layers.basic import AddNorm, Embedding, Linear


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


@dataclass(frozen=True)
class Weights:
    """The tensors under a prefix. `weights / "mlp"` goes one level down."""

    checkpoint: Source
    backend: Backend
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def read(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.read(self.prefix + name, shape)

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.backend.device, torch.float32, copy=True)

    def embedding(self, name: str, rows: int, size: int) -> Embedding:
        return Embedding(self.backend, self.read(f"{name}.weight", rows, size))

    def linear(
        self,
        inputs: int,
        outputs: dict[str, int],
        activation: Activation = Activation.NONE,
        *,
        bias: bool = False,
        transposed: bool = False,
    ) -> Linear:
        """One layer that computes all the named projections of the same input, side by side."""
        weights = [
            self.read(f"{name}.weight", inputs, size).T
            if transposed
            else self.read(f"{name}.weight", size, inputs)
            for name, size in outputs.items()
        ]
        biases = [self.read(f"{name}.bias", size) for name, size in outputs.items() if bias]
        return Linear(self.backend, _join(weights), _join(biases) if bias else None, activation)

    def norm(self, name: str, size: int, eps: float, *, layer_norm: bool = False) -> Norm:
        bias = self.on_device(self.read(f"{name}.bias", size)) if layer_norm else None
        return Norm(self.on_device(self.read(f"{name}.weight", size)), bias, eps)

    def add_norm(self, name: str, size: int, eps: float, *, layer_norm: bool = False) -> AddNorm:
        return AddNorm(self.backend, self.norm(name, size, eps, layer_norm=layer_norm))


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
