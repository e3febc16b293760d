"""Builds a rank's part of a Mamba or Mamba-2 mixer, whose tensors every family names alike."""

import math
from dataclasses import dataclass
from typing import Literal

import msgspec

from llm_engine.backends.ops.gates import GatedNorm
from llm_engine.backends.ops.state_space import SelectiveSsm, Ssd
from llm_engine.layers.basic import Linears
from llm_engine.layers.mamba import Mamba2Mixer, MambaMixer
from llm_engine.layers.sharding import Split, side_by_side
from llm_engine.models.weights import Weights


class _Infinity(msgspec.Struct):
    """Infinity as transformers writes it today. Older files have the bare word."""

    word: Literal["Infinity"] = msgspec.field(name="__float__")


StepLimit = tuple[float, float | _Infinity] | None

_HEADS = "heads of a Mamba-2 group"


@dataclass(frozen=True, kw_only=True)
class _Shape:
    hidden: int
    state_size: int
    kernel: int
    bias: bool  # of the first and last projections
    conv_bias: bool


@dataclass(frozen=True, kw_only=True)
class MambaShape(_Shape):
    """The sizes of a whole Mamba mixer."""

    channels: int
    step_rank: int | Literal["auto"]
    eps: float | None = None  # of norms on the time step, B and C, if it has them

    def build(self, weights: Weights) -> MambaMixer:
        hidden, size, whole = self.hidden, self.state_size, self.channels
        rank = math.ceil(hidden / 16) if self.step_rank == "auto" else self.step_rank
        channels = weights.shard.split(whole, "channels of a Mamba layer")
        own, rows = channels.own, side_by_side(channels, channels)
        normed = {"dt_layernorm": rank, "b_layernorm": size, "c_layernorm": size}
        small = weights.unrounded()  # an error in a time step or in B stays in the state
        return MambaMixer(
            weights.backend,
            0,
            weights.linear(hidden, {"in_proj": 2 * whole}, bias=self.bias, rows=rows),
            weights.conv({"conv1d": whole}, self.kernel, bias=self.conv_bias, rows=[own]),
            small.linear(whole, {"x_proj": rank + 2 * size}, columns=own),
            tuple(
                weights.add_norm(*each, self.eps) for each in normed.items() if self.eps is not None
            ),
            small.linear(rank, {"dt_proj": whole}, rows=[own]),
            SelectiveSsm(
                weights.rates("A_log", whole, size, part=[own]).T.contiguous(),
                weights.vector("dt_proj.bias", channels),
                weights.vector("D", channels),
            ),
            weights.linear(whole, {"out_proj": hidden}, bias=self.bias, columns=own),
        )


@dataclass(frozen=True, kw_only=True)
class Mamba2Shape(_Shape):
    """The sizes of a whole Mamba-2 mixer. Raises `ValueError` if they do not go together."""

    heads: int
    head_size: int
    groups: int
    eps: float
    step_limit: StepLimit

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"n_groups is {self.groups}, and must divide {self.heads} Mamba heads")
        if not self._limits[0] <= self._limits[1]:
            raise ValueError("time_step_limit must be a lower bound and then an upper one")

    def build(self, weights: Weights) -> Mamba2Mixer:
        shard, size = weights.shard, self.head_size
        heads, groups = shard.grouped(self.heads, self.groups, _HEADS)
        inner, shared = heads.times(size), groups.times(self.state_size)
        convolved = inner.total + 2 * shared.total
        sharers = range(shard.tensor.size if self.groups < shard.tensor.size else 0)
        parts = [shard.grouped(self.heads, self.groups, _HEADS, rank)[0] for rank in sharers]
        normed = Split(range(inner.total), inner.total) if parts else inner
        in_proj = {"in_proj": inner.total + convolved + self.heads}
        rows = side_by_side(inner, inner, shared, shared, heads)
        # An error in a time step stays in the state, so --quantization spares those rows.
        apart = [(weights, rows[:-1]), (weights.unrounded(), rows[-1:])]
        return Mamba2Mixer(
            weights.backend,
            0,
            Linears(
                [
                    maker.linear(self.hidden, in_proj, bias=self.bias, rows=own)
                    for maker, own in (apart if weights.rounds else [(weights, rows)])
                ]
            ),
            weights.conv(
                {"conv1d": convolved},
                self.kernel,
                bias=self.conv_bias,
                rows=side_by_side(inner, shared, shared),
            ),
            Ssd(
                weights.rates("A_log", self.heads, part=[heads.own]),
                weights.vector("dt_bias", heads),
                weights.vector("D", heads),
                size,
                self.state_size,
                len(groups.own),
                *self._limits,
            ),
            GatedNorm(
                weights.vector("norm.weight", normed),
                inner.total // self.groups,
                self.eps,
                gates_first=True,
            ),
            weights.linear(
                inner.total, {"out_proj": self.hidden}, bias=self.bias, columns=inner.own
            ),
            tuple(len(part.own) * size for part in parts),
        )

    @property
    def _limits(self) -> tuple[float, float]:
        least, most = self.step_limit or (0.0, math.inf)
        return least, math.inf if isinstance(most, _Infinity) else most
