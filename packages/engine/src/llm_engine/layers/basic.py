"""Linear layers, embeddings and norms."""

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.backends.parameters import Activation, Adapters, Norm


class Linear:
    def __init__(
        self,
        backend: Backend,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
    ) -> None:
        self.backend = backend
        self.matrix = backend.pack(weight, bias, activation)
        self.adapters: Adapters | None = None

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """`batch` says which adapter each row has."""
        if self.adapters is None or batch is None:
            return self.backend.linear(x, self.matrix)
        return self.backend.adapted_linear(x, self.matrix, self.adapters, batch)


class Embedding(Linear):
    """A table of rows. Called as a linear layer, it is the output head that is tied to it."""

    def lookup(self, ids: Tensor) -> Tensor:
        return self.backend.embed(ids, self.matrix)


class AddNorm:
    """Adds a sublayer's output to the residual stream, in place, and returns the stream's norm."""

    def __init__(self, backend: Backend, norm: Norm) -> None:
        self.backend = backend
        self.norm = norm

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        return self.backend.norm(residual, update, self.norm)


def scaled(backend: Backend, factor: float, x: Tensor) -> Tensor:
    """In place."""
    if factor != 1:
        backend.scale(x, factor)
    return x


def parameters_of(*layers: Linear | None) -> int:
    return sum(layer.matrix.parameters for layer in layers if layer is not None)
