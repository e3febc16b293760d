"""A short causal convolution over each channel, whose state is its last inputs."""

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
class Conv:
    """The parameters of a depthwise convolution, in float32."""

    weight: Tensor  # [kernel, channels], with a kernel of 2 or more; the last row is the newest
    bias: Tensor | None
    has_silu: bool

    @property
    def state(self) -> StateShape:
        kernel, channels = self.weight.shape
        return StateShape((kernel - 1) * channels, channels)


@op
def causal_conv(
    backend: object,
    x: Tensor,
    batch: Batch,
    state: LayerState,
    conv: Conv,
    gates: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Returns the convolution of `x` over each sequence's tokens, as a scan.

    With `gates`, it returns `gates[1] * conv(gates[0] * x)`.
    """
    inputs, (kernel, channels) = x if gates is None else gates[0] * x, conv.weight.shape

    def output(before: Tensor, after: Tensor, row: int) -> Tensor:
        y = (torch.cat([before[:1], after]) * conv.weight).sum(0)
        y = y if conv.bias is None else y + conv.bias
        y = functional.silu(y) if conv.has_silu else y
        return y if gates is None else gates[1][row] * y

    def update(last: Tensor, new: Tensor) -> Tensor:
        return torch.cat([last[1:], new[None]])

    return scan_tokens(state, batch, (kernel - 1, channels), inputs, update, output, channels)


@causal_conv.example
def _(given: ExampleInputs) -> list[Tensor]:
    conv = Conv(given.put(given.random(4, 150, scale=0.5)), given.put(given.random(150)), True)
    convolve = causal_conv.bind(given.backend)
    return example_scans(given, conv.state, [150], convolve, conv)


@causal_conv.example
def _(given: ExampleInputs) -> list[Tensor]:
    conv = Conv(given.put(given.random(3, 64, scale=0.5)), None, False)

    def call(x: Tensor, first: Tensor, last: Tensor, batch: Batch, state: LayerState) -> Tensor:
        return causal_conv.bind(given.backend)(x, batch, state, conv, (first, last))

    return example_scans(given, conv.state, [64] * 3, call)
