"""The small layers that follow pooling: a classifier's head, or an embedder's projections.

They run on the host in float32, for one sequence at a time, so their bits depend on no other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.dummy import DummyCheckpoint
from llm_engine.models.tensors import Tensors, TensorSource
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles

Vector = NDArray[np.float32]
VectorFunction = Callable[[Vector], Vector]

# By the classes of torch.nn, and by the names in a config.json, in lower case.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


@dataclass(frozen=True)
class Dense:
    """A linear layer and its activation."""

    name: str
    outputs: int | None = None  # by default as many as its inputs
    activation: str = "identity"
    has_bias: bool = True
    has_residual: bool = False
    folder: str = ""  # of a module that has a file of weights to itself

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise SetupError(
                f"The activation {self.activation} of {self.folder or self.name} is not supported. "
                f"These are: {', '.join(_ACTIVATIONS)}."
            )

    def load(self, tensors: Tensors, inputs: int) -> VectorFunction:
        outputs, activation = self.outputs or inputs, _ACTIVATIONS[self.activation]
        weight = _read(tensors, f"{self.name}.weight", outputs, inputs).numpy()
        bias = _read(tensors, f"{self.name}.bias", outputs).numpy() if self.has_bias else 0
        is_projected = self.has_residual and outputs != inputs
        skip = _read(tensors, "residual.weight", outputs, inputs).numpy() if is_projected else None

        def apply(x: Vector) -> Vector:
            y: Vector = activation(torch.from_numpy(_product(weight, x) + bias)).numpy()
            return y + (x if skip is None else _product(skip, x)) if self.has_residual else y

        return apply


@dataclass(frozen=True)
class LayerNorm:
    """A layer norm."""

    name: str
    eps: float = 1e-5
    has_bias: bool = True
    folder: str = ""

    def load(self, tensors: Tensors, inputs: int) -> VectorFunction:
        weight = _read(tensors, f"{self.name}.weight", inputs)
        bias = _read(tensors, f"{self.name}.bias", inputs) if self.has_bias else None
        rest = (inputs,), weight, bias, self.eps
        return lambda x: functional.layer_norm(torch.from_numpy(x), *rest).numpy()


PooledLayer = Dense | LayerNorm


def load_layers(
    layers: Sequence[PooledLayer], source: TensorSource, files: ModelFiles, width: int
) -> tuple[VectorFunction, str]:
    """The layers as one function, and a digest of those weights that are not in `source`."""
    loaded, digest = [], ""
    for layer in layers:
        own = None
        if layer.folder and not isinstance(source, DummyCheckpoint):
            own = Checkpoint(files, is_quiet=True, names=[f"{layer.folder}/model.safetensors"])
        loaded.append(layer.load(Tensors(own or source), width))
        digest += own.finish().hex() if own else ""
        width = layer.outputs or width if isinstance(layer, Dense) else width
    return lambda vector: reduce(lambda x, apply: apply(x), loaded, vector), digest


def _read(tensors: Tensors, name: str, *shape: int) -> Tensor:
    return tensors.read(name, *shape).to("cpu", torch.float32, copy=True)


def _product(weight: Vector, x: Vector) -> Vector:
    """Multiply without BLAS, whose order of additions depends on its threads."""
    return np.asarray(np.einsum("oi,i->o", weight, x))
