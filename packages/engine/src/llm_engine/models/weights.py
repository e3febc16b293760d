"""Builds layers from a checkpoint's tensors."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.backends.parameters import Activation, Norm
from llm_engine.layers.basic import AddNorm, Embedding, Linear
from llm_engine.layers.mlp import Mlp


class Source(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


class Projections(NamedTuple):
    """A linear layer, and the checkpoint's modules that it is made of, with their outputs."""

    layer: Linear
    modules: dict[str, int]


@dataclass(frozen=True)
class Weights:
    """The tensors under a prefix. `weights / "mlp"` goes one level down."""

    checkpoint: Source
    backend: Backend
    prefix: str = ""
    projections: list[Projections] = field(default_factory=list)  # so far, under any prefix

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def find(self, probe: str, *prefixes: str) -> "Weights":
        """Under whichever prefix has that tensor, since a family is saved in several ways."""
        choices = [self / prefix if prefix else self for prefix in prefixes]
        return next((choice for choice in choices if probe in choice), choices[0])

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
        layer = Linear(self.backend, _join(weights), _join(biases) if bias else None, activation)
        self.projections.append(
            Projections(layer, {self.prefix + k: v for k, v in outputs.items()})
        )
        return layer

    def experts(self, count: int, size: int, inner: int, gate: str, up: str, down: str) -> Mlp:
        """From modules that are numbered under this prefix."""

        def stack(names: list[str], *shape: int) -> Tensor:
            parts = [
                self.read(f"{i}.{name}.weight", *shape) for i in range(count) for name in names
            ]
            return torch.stack(parts).view(count, -1, shape[1])

        return Mlp(
            Linear(self.backend, stack([gate, up], inner, size), None, Activation.GATED_SILU),
            Linear(self.backend, stack([down], size, inner)),
        )

    def norm(self, name: str, size: int, eps: float, *, layer_norm: bool = False) -> Norm:
        is_old = f"{name}.weight" not in self and f"{name}.gamma" in self  # as the first BERTs are
        scale, shift = ("gamma", "beta") if is_old else ("weight", "bias")
        bias = self.on_device(self.read(f"{name}.{shift}", size)) if layer_norm else None
        return Norm(self.on_device(self.read(f"{name}.{scale}", size)), bias, eps)

    def add_norm(self, name: str, size: int, eps: float, *, layer_norm: bool = False) -> AddNorm:
        return AddNorm(self.backend, self.norm(name, size, eps, layer_norm=layer_norm))


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
