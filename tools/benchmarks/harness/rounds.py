"""Compares in alternating rounds, since a machine's speed drifts more than most effects."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeVar

T = TypeVar("T")


def take_turns(sides: Sequence[Callable[[], T]], turn: int) -> list[T]:
    """Calls each side once, backwards in an odd turn. The results are in the sides' own order."""
    step = -1 if turn % 2 else 1
    return [side() for side in sides[::step]][::step]


def alternate(
    sides: Sequence[Callable[[], float]], rounds: int, *, swap: bool = False
) -> list[Sequence[float]]:
    """Returns each side's figures, by round. With `swap`, every other round goes backwards."""
    figures = [take_turns(sides, number if swap else 0) for number in range(rounds)]
    return list(zip(*figures, strict=True))


def compare(own: Sequence[float], baseline: Sequence[float], unit: str, decimals: int = 1) -> str:
    """Describes both medians, and the median and range of the ratios within a round."""
    ratios = [a / b for a, b in zip(own, baseline, strict=True)]
    return (
        f"{median(own):.{decimals}f} against {median(baseline):.{decimals}f} {unit}; "
        f"median ratio {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
    )
