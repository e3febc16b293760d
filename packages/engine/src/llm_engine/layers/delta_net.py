"""Linear attention by the gated delta rule: Gated DeltaNet, and Kimi Delta Attention (KDA)."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.conv import Conv, causal_conv
from llm_engine.backends.ops.delta_rule import DeltaRule, delta_rule
from llm_engine.backends.ops.gates import GatedNorm, gated_norm
from llm_engine.backends.states import StateShape
from llm_engine.layers.basic import Linear, Linears, parameters_of
from llm_engine.layers.mixer import Mixer


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """A convolution of queries, keys and values, the delta rule, and a gated norm of each head."""

    inputs: Linears  # to the queries, keys and values, the norm's gate, dt and beta
    conv: Conv
    rule: DeltaRule
    norm: GatedNorm
    output: Linear
    _convolve: Callable[..., Tensor] = field(init=False, repr=False, compare=False)
    _scan: Callable[..., Tensor] = field(init=False, repr=False, compare=False)
    _normalize: Callable[..., Tensor] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_convolve", causal_conv.bind(self.backend))
        object.__setattr__(self, "_scan", delta_rule.bind(self.backend))
        object.__setattr__(self, "_normalize", gated_norm.bind(self.backend))

    @property
    def states(self) -> tuple[StateShape, ...]:
        return self.conv.state, self.rule.state

    @property
    def parameters(self) -> int:
        return parameters_of(*self.inputs.layers, self.output)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, gate, dt, beta = self.project(x, batch)
        last_inputs, state = batch.states[self.state_index : self.state_index + 2]
        keys = self.rule.key_heads * self.rule.key_size
        qkv = self._convolve(qkv, batch, last_inputs, self.conv)
        q, k, v = qkv.split([keys, keys, self.output.inputs], dim=1)
        mixed = self._scan(q, k, v, dt, beta, batch, state, self.rule)
        return self.output(self._normalize(mixed, gate, self.norm), batch)

    def project(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """Returns the convolution's inputs, the norm's gate, dt and beta."""
        heads = len(self.rule.rates)
        return self.inputs(x, batch, [self.conv.weight.shape[1], self.output.inputs, heads, heads])


@dataclass(frozen=True)
class KimiDeltaAttention(GatedDeltaNet):
    """Gated DeltaNet with a dt for each key channel. That and the gate are of low rank."""

    expand_gate: Linear
    expand_dt: Linear

    @property
    def parameters(self) -> int:
        return super().parameters + parameters_of(self.expand_gate, self.expand_dt)

    def project(self, x: Tensor, batch: Batch) -> list[Tensor]:
        ranks = self.expand_gate.inputs, self.expand_dt.inputs
        widths = self.conv.weight.shape[1], *ranks, len(self.rule.rates)
        qkv, gate, dt, beta = self.inputs(x, batch, widths)
        return [qkv, self.expand_gate(gate, batch), self.expand_dt(dt, batch), beta]
