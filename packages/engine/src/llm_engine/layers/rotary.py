"""The table of rotary angles, under each way of scaling them."""

import math
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from llm_proto.errors import SetupError


class Rope(msgspec.Struct):
    """`rope_parameters` in a config, or `rope_scaling` in an older one."""

    rope_type: str | None = None
    type: str = "default"  # the older name of `rope_type`
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


def _llama3(frequencies: Tensor, rope: Rope) -> Tensor:
    """Slows the long wavelengths by `factor`, keeps the short ones, and blends in between."""
    turns = rope.original_max_position_embeddings / (2 * math.pi / frequencies)
    span = rope.high_freq_factor - rope.low_freq_factor
    kept = ((turns - rope.low_freq_factor) / span).clamp(0, 1)
    return (1 - kept) * frequencies / rope.factor + kept * frequencies


_SCALINGS: dict[str, Callable[[Tensor, Rope], Tensor]] = {
    "default": lambda frequencies, rope: frequencies,
    "linear": lambda frequencies, rope: frequencies / rope.factor,
    "llama3": _llama3,
}


def rotary_table(rope: Rope, theta: float, head_size: int, positions: int) -> Tensor:
    """[positions, head_size]: cosines, then sines."""
    kind = rope.rope_type or rope.type
    if kind not in _SCALINGS:
        raise SetupError(f"Rope scaling {kind!r} is not supported; {', '.join(_SCALINGS)} are.")
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
    frequencies = _SCALINGS[kind](1.0 / (rope.rope_theta or theta) ** exponents, rope)
    # The angles are rounded to fp32, as they were in training.
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)
