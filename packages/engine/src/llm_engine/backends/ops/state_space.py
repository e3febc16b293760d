"""The selective state spaces of Mamba and Mamba-2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op
from llm_engine.backends.ops.scans import example_scans, scan_tokens
from llm_engine.backends.states import LayerState, StateShape


@dataclass(frozen=True)
class SelectiveSsm:
    """The parameters of Mamba's state space, in float32. Each element has a decay of its own."""

    rates: Tensor  # [state size, channels]: A, which is -exp(A_log)
    dt_bias: Tensor  # [channels]
    skip: Tensor  # [channels]: D

    @property
    def state(self) -> StateShape:
        size, channels = self.rates.shape
        return StateShape(size * channels, 2 * channels + size)


@dataclass(frozen=True)
class Ssd:
    """The parameters of Mamba-2's state space, in float32. Each head has one decay."""

    rates: Tensor  # [heads]: A, which is -exp(A_log)
    dt_bias: Tensor  # [heads]
    skip: Tensor  # [heads]: D
    head_size: int
    state_size: int
    groups: int  # of as many adjacent heads each, which share B and C
    least_dt: float = 0.0
    most_dt: float = math.inf

    @property
    def state(self) -> StateShape:
        heads, size = len(self.rates), self.state_size
        inner = heads * self.head_size
        return StateShape(inner * size, inner + heads + self.groups * size)


@op
def selective_scan(
    backend: object,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    batch: Batch,
    state: LayerState,
    ssm: SelectiveSsm,
) -> Tensor:
    """Scans `h = exp(d * A) * h + b ⊗ (d * x)`, where `d = softplus(dt + dt_bias)`.

    Returns `(c @ h + D * x) * silu(gate)`. `b` and `c` are [tokens, state size], and the others
    [tokens, channels].
    """
    size, channels = ssm.rates.shape

    def update(h: Tensor, inputs: Tensor) -> Tensor:
        x, dt, b = inputs.split([channels, channels, size])
        step = functional.softplus(dt + ssm.dt_bias)
        after: Tensor = (step * ssm.rates).exp() * h + b[:, None] * (step * x)
        return after

    def output(before: Tensor, h: Tensor, row: int) -> Tensor:
        return (c[row] @ h + ssm.skip * x[row]) * functional.silu(gate[row])

    inputs = torch.cat([x, dt, b], dim=1)
    return scan_tokens(state, batch, ssm.rates.shape, inputs, update, output, channels)


@op
def ssd_scan(
    backend: object,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    batch: Batch,
    state: LayerState,
    ssd: Ssd,
) -> Tensor:
    """Scans `h = exp(d * A) * h + b ⊗ (d * x)` for each head, and returns `c @ h + D * x`.

    `d` is `softplus(dt + dt_bias)`, clamped. `x` is [tokens, heads * head size], `dt` is [tokens,
    heads], and `b` and `c` are [tokens, groups * state size].
    """
    heads, size = len(ssd.rates), ssd.state_size

    def by_head(shared: Tensor) -> Tensor:
        return shared.view(ssd.groups, size, 1).repeat_interleave(heads // ssd.groups, dim=0)

    def update(h: Tensor, inputs: Tensor) -> Tensor:
        x, dt, b = inputs.split([heads * ssd.head_size, heads, ssd.groups * size])
        step = functional.softplus(dt + ssd.dt_bias).clamp(ssd.least_dt, ssd.most_dt)
        decay, scaled = (step * ssd.rates).exp(), step[:, None] * x.view(heads, -1)
        after: Tensor = decay[:, None, None] * h + by_head(b) * scaled[:, None]
        return after

    def output(before: Tensor, h: Tensor, row: int) -> Tensor:
        return (by_head(c[row]) * h).sum(1) + ssd.skip[:, None] * x[row].view(heads, -1)

    shape, inputs = (heads, size, ssd.head_size), torch.cat([x, dt, b], dim=1)
    return scan_tokens(state, batch, shape, inputs, update, output, x.shape[1])


@selective_scan.example
def _(given: ExampleInputs) -> list[Tensor]:
    parts = -given.random(6, 70).exp(), given.random(70), given.random(70)
    ssm, scan = SelectiveSsm(*map(given.put, parts)), selective_scan.bind(given.backend)
    return example_scans(given, ssm.state, [70, 70, 6, 6, 70], scan, ssm)


@ssd_scan.example
def _(given: ExampleInputs) -> list[Tensor]:
    parts = -given.random(4).exp(), given.random(4), given.random(4)
    rates, dt_bias, skip = map(given.put, parts)
    ssd, scan = Ssd(rates, dt_bias, skip, 24, 12, 2, 0.1, 1.5), ssd_scan.bind(given.backend)
    return example_scans(given, ssd.state, [96, 4, 24, 24], scan, ssd)
