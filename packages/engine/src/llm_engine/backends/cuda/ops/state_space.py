"""The Triton kernels of Mamba's and Mamba-2's state spaces."""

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
from llm_engine.backends.ops import state_space as ops
from llm_engine.backends.states import LayerState


@ops.selective_scan.register("cuda")
def selective_scan(
    backend: CudaBackend,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    batch: Batch,
    state: LayerState,
    ssm: ops.SelectiveSsm,
) -> Tensor:
    out, (size, channels) = backend.empty(*x.shape, dtype=backend.dtype), ssm.rates.shape
    tiling = Tiling.of(1, channels, size, logged := (x, dt, b))
    parameters = ssm.rates.contiguous(), ssm.dt_bias, ssm.skip
    scan(_selective_scan, Rows.of(out, *logged, c, gate), batch, state, tiling, *parameters)
    return out


@triton.jit
def _selective_scan(
    pool: "Pool",
    rows: "Rows",
    rates: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    T: tl.constexpr,
) -> None:
    if is_idle(pool):
        return
    _, channels, element, floats = own_tile(T)
    parameters = (
        tl.load(rates + element[0] * T.width + channels[0], floats[1], 0.0),
        tl.load(dt_bias + channels[0], channels[1], 0.0),
        tl.load(skip + channels[0], channels[1], 0.0),
    )
    read = channels, channels, element, element, channels
    walk(pool, rows, (floats,), read, channels, _selective_update, parameters, None, T)


@triton.jit
def _selective_update(
    state: "Values", inputs: "Values", parameters: "Values", T: tl.constexpr
) -> "tuple[Values, tl.tensor]":
    x, dt, b, c, gate = inputs
    rates, dt_bias, skip = parameters
    h, y = _advance(state[0], x, softplus(dt + dt_bias), b, c, rates, skip)
    return (h,), y * (gate * tl.sigmoid(gate))


@ops.ssd_scan.register("cuda")
def ssd_scan(
    backend: CudaBackend,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    batch: Batch,
    state: LayerState,
    ssd: ops.Ssd,
) -> Tensor:
    out, heads = backend.empty(*x.shape, dtype=backend.dtype), len(ssd.rates)
    tiling = Tiling.of(heads, ssd.head_size, ssd.state_size, logged := (x, dt, b))
    sharing = heads // ssd.groups
    parameters = ssd.rates, ssd.dt_bias, ssd.skip, float(ssd.least_dt), float(ssd.most_dt)
    scan(_ssd_scan, Rows.of(out, *logged, c), batch, state, tiling, *parameters, sharing)
    return out


@triton.jit
def _ssd_scan(
    pool: "Pool",
    rows: "Rows",
    rates: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    least_dt: tl.tensor,
    most_dt: tl.tensor,
    SHARING: tl.constexpr,  # heads in a group
    T: tl.constexpr,
) -> None:
    if is_idle(pool):
        return
    head, channels, element, floats = own_tile(T)
    shared = head // SHARING * T.size + element[0], element[1]
    of_head = tl.load(rates + head), tl.load(dt_bias + head), tl.load(skip + head)
    read = channels, (head, head < T.heads), shared, shared
    walk(pool, rows, (floats,), read, channels, _ssd_update, (of_head, least_dt, most_dt), None, T)


@triton.jit
def _ssd_update(
    state: "Values", inputs: "Values", parameters: "Values", T: tl.constexpr
) -> "tuple[Values, tl.tensor]":
    x, dt, b, c = inputs
    of_head, least_dt, most_dt = parameters
    rate, dt_bias, skip = of_head
    step = softplus(dt + dt_bias)
    step = tl.where(step < least_dt, least_dt, tl.where(step > most_dt, most_dt, step))  # keeps NaN
    h, y = _advance(state[0], x, step, b, c, rate, skip)
    return (h,), y


@triton.jit
def _advance(
    h: tl.tensor,
    x: tl.tensor,
    step: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    rates: tl.tensor,
    skip: tl.tensor,
) -> "Values":
    h = tl.fma(tl.exp(step * rates), h, b * (step * x))
    return h, tl.sum(c * h, 1, keep_dims=True) + skip * x
