"""The gated delta rule of Gated DeltaNet, and of Kimi Delta Attention (KDA)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op
from llm_engine.backends.ops.scans import example_scans, scan_tokens
from llm_engine.backends.states import LayerState, StateShape

L2_EPS = 1e-6  # inside the root


@dataclass(frozen=True)
class DeltaRule:
    """The parameters of a gated delta rule, in float32."""

    rates: Tensor  # [heads]: -exp(A_log)
    dt_bias: Tensor  # [heads]; or for a decay of each key channel, [heads * key size]
    key_heads: int  # each serves as many adjacent heads
    key_size: int
    value_size: int

    @property
    def state(self) -> StateShape:
        heads = len(self.rates)
        values, keys = heads * self.value_size, self.key_heads * self.key_size
        return StateShape(values * self.key_size, keys + values + len(self.dt_bias) + heads)


@op
def delta_rule(
    backend: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor,
    batch: Batch,
    state: LayerState,
    rule: DeltaRule,
) -> Tensor:
    """Scans each head's S, [key size, value size], and returns `q @ S / sqrt(key size)`.

    `q` and `k` are first scaled to length 1. Then `S *= exp(rate * softplus(dt + dt_bias))`, and
    `S += k ⊗ sigmoid(beta) * (v - k @ S)`. `beta` is [tokens, heads].
    """
    heads = len(rule.rates)

    def unit(x: Tensor) -> Tensor:
        x = x.view(rule.key_heads, -1, 1).repeat_interleave(heads // rule.key_heads, dim=0)
        return x * (x.square().sum(1, keepdim=True) + L2_EPS).rsqrt()

    def update(s: Tensor, inputs: Tensor) -> Tensor:
        key, value, step, strength = inputs.split([k.shape[1], v.shape[1], dt.shape[1], heads])
        step, key = functional.softplus(step + rule.dt_bias).view(heads, -1, 1), unit(key)
        s = s * (rule.rates[:, None, None] * step).exp()
        error = value.view(heads, -1) - (key * s).sum(1)
        after: Tensor = s + key * (strength.sigmoid()[:, None] * error)[:, None]
        return after

    def output(before: Tensor, s: Tensor, row: int) -> Tensor:
        return (unit(q[row]) * s).sum(1) * float(rule.key_size**-0.5)

    shape, inputs = (heads, rule.key_size, rule.value_size), torch.cat([k, v, dt, beta], dim=1)
    return scan_tokens(state, batch, shape, inputs, update, output, v.shape[1])


@delta_rule.example
def _(given: ExampleInputs) -> list[Tensor]:
    rule = DeltaRule(given.put(-given.random(4).exp()), given.put(given.random(4)), 2, 12, 24)
    scan = delta_rule.bind(given.backend)
    return example_scans(given, rule.state, [24, 24, 96, 4, 4], scan, rule)


@delta_rule.example
def _(given: ExampleInputs) -> list[Tensor]:
    rule = DeltaRule(given.put(-given.random(2).exp()), given.put(given.random(32)), 2, 16, 16)
    scan = delta_rule.bind(given.backend)
    return example_scans(given, rule.state, [32, 32, 32, 32, 2], scan, rule)
