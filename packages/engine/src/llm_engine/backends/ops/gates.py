"""Gates on a sublayer's result, alone or with a norm; and the soft cap of logits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op


@dataclass(frozen=True)
class GatedNorm:
    """An RMS norm of each run of `size` columns, with a gate."""

    weight: Tensor  # float32 [columns]
    size: int
    eps: float
    gates_first: bool  # before the norm; otherwise after it
    is_sigmoid: bool = False  # otherwise SiLU


@op
def output_gate(backend: object, x: Tensor, gate: Tensor, is_softplus: bool = False) -> None:
    """Multiplies `x` in place by sigmoid(gate), or by softplus(gate).

    `gate` may have fewer columns. Each then serves an equal run of those of `x`, such as a head.
    """
    factors = functional.softplus(gate) if is_softplus else gate.sigmoid()
    x.unflatten(1, (gate.shape[1], -1)).mul_(factors[..., None])


@op
def gated_norm(backend: object, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    """Returns `norm(x * f(gate))` or `norm(x) * f(gate)`."""
    gate = gate.sigmoid() if norm.is_sigmoid else functional.silu(gate)
    runs = (x * gate if norm.gates_first else x).unflatten(1, (-1, norm.size))
    y = functional.rms_norm(runs, [norm.size], None, norm.eps).flatten(1) * norm.weight
    return y if norm.gates_first else y * gate


@op
def soft_cap(backend: object, x: Tensor, cap: float) -> None:
    """Replaces `x` with cap * tanh(x / cap), in place."""
    x.copy_(cap * torch.tanh(x / cap))


@soft_cap.example
def _(given: ExampleInputs) -> list[Tensor]:
    x, y = given.per_token(77), given.per_token(77)
    soft_cap.bind(given.backend)(x, 0.25)
    soft_cap.bind(given.backend)(y, 30.0)
    return [x, y]


@output_gate.example
def _(given: ExampleInputs) -> list[Tensor]:
    x, y = given.per_token(21), given.per_token(3 * 20)
    output_gate.bind(given.backend)(x, given.per_token(21), True)
    output_gate.bind(given.backend)(y, given.per_token(3), True)
    return [x, y]


@output_gate.example
def _(given: ExampleInputs) -> list[Tensor]:
    x, y = given.per_token(21), given.per_token(21)
    output_gate.bind(given.backend)(x, given.per_token(21))
    output_gate.bind(given.backend)(y, given.per_token(1))
    return [x, y]


@gated_norm.example
def _(given: ExampleInputs) -> list[Tensor]:
    x, gate, weight = given.per_token(72), given.per_token(72), given.put(given.random(72))
    forms = (72, True, False), (24, False, False), (36, False, True)
    norms = [GatedNorm(weight, size, 1e-5, first, sigmoid) for size, first, sigmoid in forms]
    return [gated_norm.bind(given.backend)(x, gate, norm) for norm in norms]
