"""Products with a matrix, with or without LoRA adapters."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.packed import weight_of
from llm_engine.backends.ops.registry import op
from llm_engine.backends.parameters import Activation, Adapters, Matrix


@op
def linear(backend: object, x: Tensor, matrix: Matrix) -> Tensor:
    """Returns activation(x @ weight.T + bias).

    Several matrices each take the start of an equal part of `x`, and answer side by side.
    """
    if matrix.weight.dim() == 2:
        return product(x, weight_of(matrix), matrix.bias, matrix.activation)
    parts = zip(x.chunk(matrix.count, dim=1), matrix.weight, strict=True)
    return torch.cat(
        [product(p[:, : matrix.inputs], w, None, matrix.activation) for p, w in parts], dim=1
    )


@op
def adapted_linear(
    backend: object, x: Tensor, matrix: Matrix, adapters: Adapters, batch: Batch
) -> Tensor:
    """Returns `linear` with scale * x @ A.T @ B.T added before the activation.

    Each token takes its own adapter. A token that has none gets the very bits of `linear`.
    """
    assert batch.adapters is not None
    y = product(x, weight_of(matrix), matrix.bias, Activation.NONE)
    own = batch.adapters[batch.token_slots].where(batch.token_slots >= 0, -1)
    for number in own[own >= 0].unique().tolist():
        a = adapters.a[number].view(len(adapters.sizes), adapters.rank, -1)[..., : x.shape[1]]
        b = adapters.b[number].view(-1, adapters.rank).split(list(adapters.sizes))
        parts = zip(a, b, adapters.scales[number], strict=True)
        rows = x[own == number]
        y[own == number] += torch.cat(
            [scale * rows @ a.float().T @ b.float().T for a, b, scale in parts], dim=1
        )
    return _activate(y, matrix.activation)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    return _activate(functional.linear(x, weight.float(), bias), activation)


def _activate(y: Tensor, activation: Activation) -> Tensor:
    if activation is Activation.NONE:
        return y
    if activation is Activation.RELU:
        return y.relu()
    if activation is Activation.SQUARED_RELU:
        return y.relu().square()
    gates, values = y.chunk(2, dim=1) if activation.is_gated else (y, 1)
    if activation is Activation.GATED_CLAMPED:
        gates, values = gates.clamp(max=7), y.chunk(2, dim=1)[1].clamp(-7, 7)
        return gates * (1.702 * gates).sigmoid() * (values + 1)
    if activation in (Activation.SILU, Activation.GATED_SILU):
        return functional.silu(gates) * values
    form = "none" if activation in (Activation.GELU, Activation.GATED_EXACT_GELU) else "tanh"
    return functional.gelu(gates, approximate=form) * values


@linear.example
def _(given: ExampleInputs) -> list[Tensor]:
    weight, bias = given.random(70, 77, scale=0.1), given.random(70)
    gated, stack = given.backend.pack(weight, bias, Activation.GATED_SILU), given.matrix(2, 24, 16)
    multiply = linear.bind(given.backend)
    return [multiply(given.per_token(77), gated), multiply(given.per_token(2 * 32), stack)]


@adapted_linear.example
def _(given: ExampleInputs) -> list[Tensor]:
    backend, sizes = given.backend, (32, 16)
    a, b = given.random(2, 2 * 16 * 48, scale=0.15), given.random(2, sum(sizes), 16, scale=0.25)
    adapters = Adapters(
        given.put(a, backend.dtype),
        given.put(torch.stack([backend.arrange(own, Activation.NONE) for own in b])),
        ranks=given.ints([[16, 16], [16, 16]]),
        scales=given.put(given.random(2, 2)),
        sizes=sizes,
        rank=16,
    )
    batch = replace(given.batch(), adapters=given.ints([1, 0, -1]))
    matrix = given.matrix(sum(sizes), 48)
    return [adapted_linear.bind(backend)(given.per_token(48), matrix, adapters, batch)]
