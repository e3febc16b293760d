"""What a soak saw, and the verdicts on it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

_HEALTH_SECONDS = 0.2
_REFUSAL_SECONDS = 1.0
_LEAST_OVERLOAD = 1.8  # arrivals are random, so twice capacity is not met exactly
_GROWTH = 1.05
_SPARE_FILES = 8


class Usage(NamedTuple):
    mib: float  # resident
    files: float


class Sample(NamedTuple):
    open_streams: int
    usage: dict[str, Usage]  # by process


@dataclass
class Findings:
    wanted_streams: int
    capacity: float = 0.0  # requests a second
    offered: float = 0.0  # the same, of the clients that stay
    health: list[float] = field(default_factory=list)  # seconds
    refusals: list[float] = field(default_factory=list)  # the same
    bare_refusals: int = 0  # those with no Retry-After
    ended: Counter[str] = field(default_factory=Counter)  # visits that went to plan, by kind
    faults: Counter[str] = field(default_factory=Counter)  # the others, by kind and cause
    samples: list[Sample] = field(default_factory=list)  # evenly through the overload
    idle: dict[str, Usage] = field(default_factory=dict)  # before any request
    final: dict[str, Usage] = field(default_factory=dict)  # after the last
    held_blocks: int = 0
    complaints: list[str] = field(default_factory=list)  # in the servers' log


class Verdict(NamedTuple):
    name: str
    is_met: bool
    figures: str


def judge(found: Findings) -> list[Verdict]:
    return [*_load(found), *_answers(found), *_resources(found)]


def _load(found: Findings) -> Iterator[Verdict]:
    """Whether the soak was as hard as it claims."""
    yield Verdict(
        "overload",
        found.offered >= _LEAST_OVERLOAD * found.capacity,
        f"{found.offered:.1f} requests/s were offered, and capacity is {found.capacity:.1f}",
    )
    streams = [sample.open_streams for sample in found.samples]
    files = median(sample.usage["gateway"].files for sample in found.samples)
    yield Verdict(
        "open streams",
        min(median(streams), files) >= found.wanted_streams,
        f"median {median(streams):,.0f}, least {min(streams):,}, most {max(streams):,}",
    )
    yield Verdict(
        "every kind of client",
        all(found.ended.values()),
        ", ".join(f"{count:,} {kind}" for kind, count in found.ended.items()),
    )


def _answers(found: Findings) -> Iterator[Verdict]:
    yield Verdict(
        "refusals",
        max(found.refusals, default=math.inf) <= _REFUSAL_SECONDS and not found.bare_refusals,
        f"{_spread(found.refusals, _REFUSAL_SECONDS)}, {found.bare_refusals} without Retry-After",
    )
    yield Verdict(
        "health",
        max(found.health, default=math.inf) <= _HEALTH_SECONDS,
        _spread(found.health, _HEALTH_SECONDS),
    )
    causes = "".join(f"; {count:,} {fault}" for fault, count in found.faults.most_common(5))
    yield Verdict("endings", not found.faults, f"{found.faults.total():,} were wrong{causes}")
    unexpected = [line for line in found.complaints if "client that has stopped" not in line]
    first = "".join(f", the first being {line[:300]}" for line in unexpected[:1])
    yield Verdict("log", not unexpected, f"{len(unexpected):,} warnings and errors{first}")


def _resources(found: Findings) -> Iterator[Verdict]:
    """The last quarter of the overload against the second. The first is warm-up."""
    quarter = len(found.samples) // 4
    for name, idle in found.idle.items():
        early, late = (
            Usage(*map(median, zip(*(sample.usage[name] for sample in part), strict=True)))
            for part in (found.samples[quarter : 2 * quarter], found.samples[-quarter:])
        )
        final = found.final[name]
        yield Verdict(
            f"{name}'s memory",
            0 < late.mib <= _GROWTH * early.mib,
            f"{early.mib:,.0f} MiB early, {late.mib:,.0f} late",
        )
        yield Verdict(
            f"{name}'s files",
            late.files <= _GROWTH * early.files + _SPARE_FILES
            and final.files <= idle.files + _SPARE_FILES,
            f"{idle.files:,.0f} before, {early.files:,.0f} early, {late.files:,.0f} late, "
            f"{final.files:,.0f} after",
        )
    yield Verdict("KV blocks", not found.held_blocks, f"{found.held_blocks:,} are held at the end")


def _spread(seconds: Sequence[float], bound: float) -> str:
    if not (ms := sorted(1000 * each for each in seconds)):
        return "there were none"
    return (
        f"{len(ms):,} took {median(ms):,.1f} ms at the median, {ms[len(ms) * 99 // 100]:,.0f} at "
        f"p99 and {ms[-1]:,.0f} at most; {sum(s > bound for s in seconds):,} over {1000 * bound:,g}"
    )
