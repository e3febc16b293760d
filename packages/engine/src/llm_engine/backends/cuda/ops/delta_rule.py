"""The Triton kernel of the gated delta rule."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels.activation import softplus
from llm_engine.backends.cuda.kernels.walk import (
    Pool,
    Rows,
    Tiling,
    Values,
    is_idle,
    own_tile,
    scan,
    walk,
)
from llm_engine.backends.ops import delta_rule as ops
from llm_engine.backends.states import LayerState

_L2_EPS = tl.constexpr(ops.L2_EPS)


@ops.delta_rule.register("cuda")
def delta_rule(
    backend: CudaBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor,
    batch: Batch,
    state: LayerState,
    rule: ops.DeltaRule,
) -> Tensor:
    out, heads = backend.empty(*v.shape, dtype=backend.dtype), len(rule.rates)
    tiling = Tiling.of(heads, rule.value_size, rule.key_size, logged := (k, v, dt, beta))
    parameters = rule.rates, rule.dt_bias, heads // rule.key_heads, len(rule.dt_bias) > heads
    scan(_delta_rule, Rows.of(out, *logged, q), batch, state, tiling, *parameters)
    return out


@triton.jit
def _delta_rule(
    pool: "Pool",
    rows: "Rows",
    rates: tl.tensor,
    dt_bias: tl.tensor,
    SHARING: tl.constexpr,  # heads for each key head
    DECAYS_BY_CHANNEL: tl.constexpr,
    T: tl.constexpr,
) -> None:
    if is_idle(pool):
        return
    head, values, element, floats = own_tile(T)
    keys, one = (head // SHARING * T.size + element[0], element[1]), (head, head < T.heads)
    decays = (head * T.size + element[0], element[1]) if DECAYS_BY_CHANNEL else one
    parameters = tl.load(rates + head), tl.load(dt_bias + decays[0], decays[1], 0.0)
    read = keys, values, decays, one, keys
    walk(pool, rows, (floats,), read, values, _update, parameters, None, T)


@triton.jit
def _update(
    state: "Values", inputs: "Values", parameters: "Values", T: tl.constexpr
) -> "tuple[Values, tl.tensor]":
    k, v, dt, beta, q = inputs
    rate, dt_bias = parameters
    k *= _inverse_length(k)
    s = state[0] * tl.exp(rate * softplus(dt + dt_bias))
    s = tl.fma(k, tl.sigmoid(beta) * (v - tl.sum(k * s, 1, keep_dims=True)), s)
    return (s,), tl.sum(q * s, 1, keep_dims=True) * (_inverse_length(q) * T.size**-0.5)


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _L2_EPS)
