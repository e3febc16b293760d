"""Linear layers, embeddings and norms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.backends.groups import ALONE, Group
from llm_engine.backends.ops.gates import soft_cap
from llm_engine.backends.ops.linear import adapted_linear, linear
from llm_engine.backends.ops.norm import norm as norm_op
from llm_engine.backends.parameters import Activation, Adapters, Matrix, Norm
from llm_engine.backends.quantized import Quantized


class Linear:
    """A linear layer. The ranks of `group` each have some inputs, and their results are summed."""

    def __init__(
        self,
        backend: Backend,
        weight: Tensor | Quantized,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        group: Group = ALONE,
        first: int = 0,
        is_exact: bool = False,
    ) -> None:
        """`is_exact` asks for `Backend.pack_exact`."""
        self.backend, self.group, self._is_exact = backend, group, is_exact
        self._linear, self._adapted_linear = linear.bind(backend), adapted_linear.bind(backend)
        self.matrix = replace(self._pack(weight, bias, activation), first=first)
        self.inputs, self.outputs = self.matrix.inputs, self.matrix.outputs
        self.adapters: Adapters | None = None

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """Multiplies the rows of `x`. `batch` says which adapter each row has."""
        return self.group.sum(self.partial(x, batch))

    def partial(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """Returns this rank's term of the sum."""
        if self.adapters is None or batch is None:
            return self._linear(x, self.matrix)
        return self._adapted_linear(x, self.matrix, self.adapters, batch)

    def _pack(
        self, weight: Tensor | Quantized, bias: Tensor | None, activation: Activation
    ) -> Matrix:
        if isinstance(weight, Quantized):
            return self.backend.pack_quantized(weight, bias, activation)
        pack = self.backend.pack_exact if self._is_exact else self.backend.pack
        return pack(weight, bias, activation)


class Linears:
    """Linear layers of one input, which would be one if their weights were stored alike."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers = tuple(layers)

    def __call__(self, x: Tensor, batch: Batch, widths: Sequence[int]) -> list[Tensor]:
        """Returns their results in parts of these widths, of which none spans two layers."""
        parts: list[Tensor] = []
        for layer in self.layers:
            y, start = layer(x, batch), 0
            while start < layer.outputs:
                parts.append(y[:, start : start + widths[len(parts)]])
                start += parts[-1].shape[1]
        return parts


class Embedding(Linear):
    """A table of rows. Called as a linear layer, it is the output head that is tied to it."""

    def lookup(self, ids: Tensor) -> Tensor:
        return self.group.sum(self.backend.embed(ids, self.matrix))


class SplitEmbedding(Embedding):
    """An embedding whose rows are divided among ranks. As a head, it gives each all the logits."""

    def __init__(
        self,
        backend: Backend,
        weight: Tensor | Quantized,
        group: Group,
        parts: Sequence[range],
        is_exact: bool = False,
    ) -> None:
        super().__init__(
            backend, weight, group=group, first=parts[group.rank].start, is_exact=is_exact
        )
        self.outputs, self._widths = parts[-1].stop, [len(part) for part in parts]
        self._cap: Callable[[Tensor], None] | None = None

    def cap_logits(self, cap: float) -> None:
        """Makes the head give cap * tanh(logits / cap)."""
        self._cap = partial(soft_cap.bind(self.backend), cap=cap)

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        logits = self.partial(x)
        if self._cap is not None:
            self._cap(logits)
        return self.group.gather(logits, self._widths)


class AbsentEmbedding(Embedding):
    """Stands for an embedding that another pipeline stage has. Every row in it is zeros."""

    def __init__(self, backend: Backend, rows: int, size: int) -> None:
        super().__init__(backend, torch.zeros(1, size, device=backend.device), first=rows)
        self.outputs = rows


class AddNorm:
    """Adds a sublayer's output to the residual stream, in place, and returns the stream's norm."""

    def __init__(self, backend: Backend, norm: Norm) -> None:
        self.backend = backend
        self.norm = norm
        self._add_norm = norm_op.bind(backend)

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        return self._add_norm(residual, update, self.norm)


class PostNorm(AddNorm):
    """The norm of a family that has it after each addition: the stream goes on from its result.

    So such a family's blocks are pre-norm ones, each with the norm of the sublayer before.
    """

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        x = super().__call__(residual, update)
        self.backend.put(residual, x)
        return x


def scaled(backend: Backend, factor: float, x: Tensor) -> Tensor:
    """Multiplies `x` in place, and returns it."""
    if factor != 1:
        backend.scale(x, factor)
    return x


def parameters_of(*layers: Linear | None) -> int:
    return sum(layer.matrix.parameters for layer in layers if layer is not None)
