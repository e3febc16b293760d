"""Latency bounds: as the user writes them, and in milliseconds for each class of request."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from llm_proto.errors import SetupError

Latencies = dict[str, float]  # milliseconds, by "ttft", "tpot" and "e2el"

_BOUND = re.compile(r"(?:([\w-]+)\.)?(ttft|tpot|e2el):(\d*\.?\d+)(x|ms)?")


class Bound(NamedTuple):
    """One value of --goodput: a limit in milliseconds, or a multiple of the unloaded latency."""

    kind: str | None  # the class that it is for, if not all
    metric: str
    value: float
    is_multiple: bool

    @classmethod
    def parse(cls, text: str, kinds: Sequence[str]) -> Self:
        match = _BOUND.fullmatch(text.lower())
        if not match or not float(match[3]):
            raise SetupError(
                f"--goodput: cannot read {text!r}. Bound ttft, tpot or e2el above zero, as in "
                "ttft:300, tpot:5x or short.ttft:300."
            )
        if match[1] and match[1] not in kinds:
            raise SetupError(
                f"--goodput: the workload has no class {match[1]!r}, only {', '.join(kinds)}."
            )
        return cls(match[1], match[2], float(match[3]), match[4] == "x")


def resolve(
    bounds: Sequence[Bound], kinds: Sequence[str], unloaded: Mapping[str, Latencies]
) -> dict[str, Latencies]:
    """Each class's bounds in milliseconds. One that names a class wins over one that does not."""
    resolved: dict[str, Latencies] = {kind: {} for kind in kinds}
    for bound in sorted(bounds, key=lambda bound: bound.kind is not None):
        for kind in [bound.kind] if bound.kind else kinds:
            unit = unloaded[kind][bound.metric] if bound.is_multiple else 1
            # A class of one-token replies has no TPOT to multiply.
            if unit:
                resolved[kind][bound.metric] = round(bound.value * unit, 3)
    return resolved
