"""Linear layers, embeddings and norms."""

from torch import Tensor

from llm_engine.backends.contract import Activation, Backend, Norm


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

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.linear(x, self.matrix)


class Embedding(Linear):
    """A table of rows. Called as a linear layer, it is the output head that is tied to it."""

    def lookup(self, ids: Tensor) -> Tensor:
        return self.backend.embed(ids, self.matrix)


class AddNorm:
    """Adds a sublayer's output to the residual stream, in place, and returns the stream's norm."""

    def __init__(self, backend: Backend, norm: Norm) -> None:
        self.backend = backend
        self.norm = norm

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self.backend.norm(residual, update, self.norm)
