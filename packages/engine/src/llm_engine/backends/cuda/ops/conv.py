"""The Triton kernels of the short causal convolution.

Most rows of a prompt need only the rows before them, and so one kernel takes all rows side by side.
The walk then redoes those that need the state, and stores it. Nothing is summed across threads, so
both give the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.walk import (
    Pool,
    Rows,
    Selection,
    Tiling,
    Values,
    is_idle,
    read_row,
    scan,
    walk,
)
from llm_engine.backends.ops import conv as ops
from llm_engine.backends.states import LayerState

_ROWS, _CHANNELS = 16, 128
_ALL_TOKENS = 2**30


@ops.causal_conv.register("cuda")
def causal_conv(
    backend: CudaBackend,
    x: Tensor,
    batch: Batch,
    state: LayerState,
    conv: ops.Conv,
    gates: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    out, (kernel, channels) = backend.empty(*x.shape, dtype=backend.dtype), conv.weight.shape
    rows, tiling = Rows.of(out, x, *gates or ()), Tiling.of(1, channels, 1, [x], _CHANNELS)
    parameters, reach = (conv.weight.contiguous(), conv.bias, kernel, conv.has_silu), _ALL_TOKENS
    if len(x) > len(batch.slots):
        grid, reach = (triton.cdiv(len(x), _ROWS), tiling.tiles), kernel - 1
        _convolve_rows[grid](rows, len(x), *parameters, _ROWS, tiling, **EXACT)
    factor = gates[0] if gates else None
    scan(_causal_conv, rows, batch, state, tiling, reach, *parameters, log_factor=factor)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _convolve_rows(
    rows: "Rows",
    tokens: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    KERNEL: tl.constexpr,
    HAS_SILU: tl.constexpr,
    ROWS: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """Convolves the step's rows as if they were one sequence."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * T.channels + tl.arange(0, T.channels)[None, :]
    inside = (row < tokens) & (column < T.width)
    window: "Values" = ()
    for i in tl.static_range(KERNEL):
        earlier = row - (KERNEL - 1 - i)
        read = ((column, inside & (earlier >= 0)),) * len(rows.inputs)
        inputs = [x.to(tl.float32) for x in read_row(rows, earlier, read)]
        window += (_gated(inputs),)
    parameters = _parameters(weight, bias, (column, column < T.width), KERNEL, HAS_SILU, T)
    tl.store(rows.out + row * T.width + column, _result(window, inputs, parameters), inside)


@triton.jit(do_not_specialize=["reach"])
def _causal_conv(
    pool: "Pool",
    rows: "Rows",
    reach: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    KERNEL: tl.constexpr,
    HAS_SILU: tl.constexpr,
    T: tl.constexpr,
) -> None:
    if is_idle(pool):
        return
    channel = tl.program_id(0) * T.channels + tl.arange(0, T.channels)
    channels = channel, channel < T.width
    floats: "tuple[Selection, ...]" = ()
    for i in tl.static_range(KERNEL - 1):
        floats += ((i * T.width + channel, channels[1]),)
    parameters = _parameters(weight, bias, channels, KERNEL, HAS_SILU, T)
    read = (channels,) * len(rows.inputs)
    walk(pool, rows, floats, read, channels, _update, parameters, reach, T)


@triton.jit
def _parameters(
    weight: tl.tensor,
    bias: tl.tensor,
    channels: "Selection",
    KERNEL: tl.constexpr,
    HAS_SILU: tl.constexpr,
    T: tl.constexpr,
) -> "Values":
    weights: "Values" = ()
    for i in tl.static_range(KERNEL):
        weights += (tl.load(weight + i * T.width + channels[0], channels[1], 0.0),)
    own = 0.0 if bias is None else tl.load(bias + channels[0], channels[1], 0.0)
    return weights, own, HAS_SILU


@triton.jit
def _update(
    state: "Values", inputs: "Values", parameters: "Values", T: tl.constexpr
) -> "tuple[Values, tl.tensor]":
    state += (_gated(inputs),)
    return state[1:], _result(state, inputs, parameters)


@triton.jit
def _gated(inputs: "Values") -> tl.tensor:
    return inputs[0] * inputs[1] if len(inputs) > 1 else inputs[0]


@triton.jit
def _result(window: "Values", inputs: "Values", parameters: "Values") -> tl.tensor:
    weights, y, has_silu = parameters
    for i in tl.static_range(len(window)):
        y = tl.fma(window[i], weights[i], y)
    if has_silu:
        y *= tl.sigmoid(y)
    return y * inputs[2] if len(inputs) > 1 else y
