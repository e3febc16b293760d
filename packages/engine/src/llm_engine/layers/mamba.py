"""The mixers of Mamba and Mamba-2: a short convolution, and then a selective state space."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.conv import Conv, causal_conv
from llm_engine.backends.ops.gates import GatedNorm, gated_norm
from llm_engine.backends.ops.state_space import SelectiveSsm, Ssd, selective_scan, ssd_scan
from llm_engine.backends.states import StateShape
from llm_engine.layers.basic import AddNorm, Linear, Linears, parameters_of
from llm_engine.layers.mixer import Mixer


@dataclass(frozen=True)
class MambaMixer(Mixer):
    """Mamba. Each rank has some of the channels, and all get the same B and C."""

    input: Linear  # to x and the gate
    conv: Conv
    select: Linear  # from every rank's x to the low-rank time step, B and C
    norms: tuple[AddNorm, ...]  # of those three, or none
    step: Linear  # to each channel's time step
    ssm: SelectiveSsm
    output: Linear
    _convolve: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _scan: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_convolve", causal_conv.bind(self.backend))
        object.__setattr__(self, "_scan", selective_scan.bind(self.backend))

    @property
    def states(self) -> tuple[StateShape, ...]:
        return self.conv.state, self.ssm.state

    @property
    def exchanged(self) -> int:
        return self.select.outputs

    @property
    def parameters(self) -> int:
        return parameters_of(self.input, self.select, self.step, self.output)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inputs, state = batch.states[self.state_index : self.state_index + 2]
        x, gate = self.input(x, batch).chunk(2, dim=1)
        x, size = self._convolve(x, batch, inputs, self.conv), len(self.ssm.rates)
        dt, b, c = self.select(x, batch).split_with_sizes([self.step.inputs, size, size], dim=1)
        if self.norms:
            dt, b, c = (norm(part) for norm, part in zip(self.norms, (dt, b, c), strict=True))
        mixed = self._scan(x, self.step(dt, batch), b, c, gate, batch, state, self.ssm)
        return self.output(mixed, batch)


@dataclass(frozen=True)
class Mamba2Mixer(Mixer):
    """Mamba-2. Each rank has some of the heads, and the B and C of their groups."""

    inputs: Linears  # to the gate, x, B, C and the time step
    conv: Conv  # of x, B and C
    ssd: Ssd
    norm: GatedNorm  # of each group
    output: Linear
    # Each rank's channels, if some share a group. Each then gathers all channels for the norm.
    widths: tuple[int, ...] = ()
    _convolve: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _scan: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _normalize: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_convolve", causal_conv.bind(self.backend))
        object.__setattr__(self, "_scan", ssd_scan.bind(self.backend))
        object.__setattr__(self, "_normalize", gated_norm.bind(self.backend))

    @property
    def states(self) -> tuple[StateShape, ...]:
        return self.conv.state, self.ssd.state

    @property
    def exchanged(self) -> int:
        return len(self.norm.weight)

    @property
    def parameters(self) -> int:
        return parameters_of(*self.inputs.layers, self.output)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inputs, state = batch.states[self.state_index : self.state_index + 2]
        ssd, inner = self.ssd, self.output.inputs
        shared = ssd.groups * ssd.state_size
        sizes = [inner, inner + 2 * shared, len(ssd.rates)]
        gate, x, dt = self.inputs(x, batch, sizes)
        x = self._convolve(x, batch, inputs, self.conv)
        x, b, c = x.split_with_sizes([inner, shared, shared], dim=1)
        mixed = self._scan(x, dt, b, c, batch, state, ssd)
        return self.output(self._normalized(mixed, gate), batch)

    def _normalized(self, x: Tensor, gate: Tensor) -> Tensor:
        group, own = self.output.group, x.shape[1]
        if self.widths:
            x, gate = group.gather(x, self.widths), group.gather(gate, self.widths)
        normalized: Tensor = self._normalize(x, gate, self.norm)
        return normalized.narrow(1, sum(self.widths[: group.rank]), own)
