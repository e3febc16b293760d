"""The table of rotary angles, under each way of scaling them."""

import math
from collections.abc import Callable
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from llm_proto.errors import SetupError

Positive = Annotated[float, msgspec.Meta(gt=0)]
LONG_ROPE = "long rope"  # as a model's variant
_PIECE = 2048  # positions at a time; all of a long context at once would take gigabytes in float64


class Rope(msgspec.Struct):
    """The settings of rotary positions: a config's `rope_parameters`, or older `rope_scaling`."""

    rope_type: str | None = None
    type: str = "default"  # the older name of `rope_type`
    rope_theta: Positive | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, msgspec.Meta(ge=2)] | None = None
    attention_factor: float | None = None
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: Positive | None = None  # yarn
    beta_slow: Positive | None = None
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    llama_4_scaling_beta: float | None = None  # Ministral 3's, for `query_scales`
    short_factor: tuple[float, ...] = ()  # longrope
    long_factor: tuple[float, ...] = ()
    mrope_section: tuple[int, ...] = ()  # the frequencies that go to each axis of an image
    full_attention: None = None  # parameters by type of layer are for a family that says so
    sliding_attention: None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type

    @property
    def theta(self) -> float:
        return self.rope_theta or 10000.0

    @property
    def stretch(self) -> float:
        return self.factor or 1.0

    @property
    def original(self) -> int:
        return self.original_max_position_embeddings or 8192

    @property
    def is_longrope(self) -> bool:
        return _SCALINGS.get(self.kind) is _longrope

    def is_long(self, positions: int) -> bool:
        """Whether LongRoPE takes its long factors.

        That goes by the longest sequence allowed, so that no token depends on later ones.
        """
        return self.is_longrope and positions > self.original

    def yarn_scale(self, weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(self.stretch, 1))


class RopeByLayerType(msgspec.Struct):
    """The `rope_parameters` of a family whose sliding layers have their own."""

    full_attention: Rope | None = None
    sliding_attention: Rope | None = None


# Each gives the frequencies, and a factor on the cosines and sines.
Scaling = Callable[[Tensor, Rope, int], tuple[Tensor, float]]


def _plain(frequencies: Tensor, rope: Rope, positions: int) -> tuple[Tensor, float]:
    return frequencies, 1


def _llama3(frequencies: Tensor, rope: Rope, positions: int) -> tuple[Tensor, float]:
    """Slows the long wavelengths by `factor`, keeps the short ones, and blends in between."""
    turns = rope.original / (2 * math.pi / frequencies)
    span = rope.high_freq_factor - rope.low_freq_factor
    kept = ((turns - rope.low_freq_factor) / span).clamp(0, 1)
    return (1 - kept) * frequencies / rope.stretch + kept * frequencies, 1


def _yarn(frequencies: Tensor, rope: Rope, positions: int) -> tuple[Tensor, float]:
    """Scales as `_llama3` does, but the blend is linear in a frequency's number."""
    count = len(frequencies)
    low, high = (
        count * math.log(rope.original / (2 * math.pi * turns), rope.theta)
        for turns in (rope.beta_fast or 32, rope.beta_slow or 1)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    slowed = ((torch.arange(count) - low) / (high - low or 0.001)).clamp(0, 1)
    scale = rope.yarn_scale()
    if rope.mscale and rope.mscale_all_dim:
        scale = rope.yarn_scale(rope.mscale) / rope.yarn_scale(rope.mscale_all_dim)
    blend = slowed * frequencies / rope.stretch + (1 - slowed) * frequencies
    return blend, rope.attention_factor or scale


def _longrope(frequencies: Tensor, rope: Rope, positions: int) -> tuple[Tensor, float]:
    factors = rope.long_factor if rope.is_long(positions) else rope.short_factor
    if len(factors) != len(frequencies):
        raise SetupError(f"LongRoPE needs {len(frequencies)} factors, and has {len(factors)}.")
    scale = math.sqrt(1 + math.log(max(rope.stretch, 1), rope.original))
    return frequencies / torch.tensor(factors), rope.attention_factor or scale


def _proportional(frequencies: Tensor, rope: Rope, positions: int) -> tuple[Tensor, float]:
    """Its pairs span the whole head, and the slow ones beyond its share do not turn."""
    turning = int((rope.partial_rotary_factor or 1) * len(frequencies))
    return frequencies.where(torch.arange(len(frequencies)) < turning, 0) / rope.stretch, 1


_SCALINGS: dict[str, Scaling] = {
    "default": _plain,
    "divided": lambda frequencies, rope, _: (_longrope(frequencies, rope, 0)[0], 1),  # GGUF's
    "dynamic": _plain,  # it scales only beyond the context length
    "linear": lambda frequencies, rope, _: (frequencies / rope.stretch, 1),
    "llama3": _llama3,
    "longrope": _longrope,
    "mrope": _plain,
    "proportional": _proportional,
    "su": _longrope,
    "yarn": _yarn,
}


def rotary_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """Returns [positions, the elements that turn]: cosines, then sines."""
    if rope.kind not in _SCALINGS:
        raise SetupError(
            f"Rope scaling {rope.kind!r} is not supported; {', '.join(_SCALINGS)} are."
        )
    is_whole = rope.kind == "proportional"
    size = head_size if is_whole else int(head_size * (rope.partial_rotary_factor or 1))
    exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
    frequencies, scale = _SCALINGS[rope.kind](1.0 / rope.theta**exponents, rope, positions)
    table = torch.empty(positions, 2, len(frequencies), dtype=torch.float32)
    numbers = torch.arange(positions, dtype=torch.float32)
    for rows, own in zip(table.split(_PIECE), numbers.split(_PIECE), strict=True):
        angles = torch.outer(own, frequencies).double()  # rounded to fp32, as in training
        rows[:, 0], rows[:, 1] = scale * angles.cos(), scale * angles.sin()
    return table.flatten(1)


def query_scales(beta: float, period: int, positions: int, first: int = 0) -> Tensor:
    """Returns `HeadOptions.query_scales`: 1 + beta * log(1 + the periods that have passed).

    Positions are counted from `first`.
    """
    periods = torch.arange(first, first + positions) // period
    return (1 + beta * periods.double().log1p()).float()
