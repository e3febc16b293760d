"""LFM2's mixer: a short convolution between two gates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.conv import Conv, causal_conv
from llm_engine.backends.states import StateShape
from llm_engine.layers.basic import Linear, parameters_of
from llm_engine.layers.mixer import Mixer


@dataclass(frozen=True)
class ShortConv(Mixer):
    """Computes `C * conv(B * x)`. Each rank has some of the channels."""

    input: Linear  # to B, C and x
    conv: Conv
    output: Linear
    _convolve: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_convolve", causal_conv.bind(self.backend))

    @property
    def states(self) -> tuple[StateShape, ...]:
        return (self.conv.state,)

    @property
    def parameters(self) -> int:
        return parameters_of(self.input, self.output)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        b, c, x = self.input(x, batch).chunk(3, dim=1)
        mixed = self._convolve(x, batch, batch.states[self.state_index], self.conv, (b, c))
        return self.output(mixed, batch)
