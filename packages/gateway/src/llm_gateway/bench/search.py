"""Finds the highest request rate that a server sustains, in few trials."""

import math
from collections.abc import Callable

_MOST_HALVINGS = 3


def highest_rate(
    sustains: Callable[[float], bool], start: float, precision: float, give_up: bool = False
) -> float | None:
    """Search for the rate: double or halve until the answer changes, and then bisect.

    With `give_up`, nothing below `start` is tried.
    """
    low = high = start
    if sustains(start):
        while sustains(high := 2 * low):
            low = high
    else:
        for _ in range(0 if give_up else _MOST_HALVINGS):
            if sustains(low := high / 2):
                break
            high = low
        else:
            return None
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if sustains(middle) else (low, middle)
    return low
