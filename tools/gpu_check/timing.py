"""Times launches in a graph, so that the host's speed does not count."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

from gpu_check.card import Card
from gpu_check.figures import report

Launch = Callable[[], object]

_ROTATED_BYTES = 2**28  # several times any L2 cache
_FEWEST_LAUNCHES, _MOST_COPIES = 8, 32
_ROUND_SECONDS = 0.01


def copies(card: Card, size: float) -> range:
    """Numbers the copies of data that launches take in turn, so that none reads from a cache."""
    wanted = min(math.ceil(_ROTATED_BYTES / size), _MOST_COPIES)
    return range(1 if card.only_compiles else card.size(wanted, 2))


def measure(
    card: Card,
    figure: str,
    launches: Sequence[Launch],
    size: float,
    flops: float = 0,
    in_graph: bool = True,
) -> None:
    """Reports a launch's time. `size` and `flops` are the least that it must read and compute."""
    launches[0]()  # which compiles it
    if card.only_compiles:
        return
    seconds = time_launches(card, launches, _ROUND_SECONDS, in_graph)
    rates = {"gigabytes_per_second": size / seconds / 1e9, "teraflops": flops / seconds / 1e12}
    report(figure, microseconds=1e6 * seconds, **{name: r for name, r in rates.items() if r})


def time_launches(
    card: Card, launches: Sequence[Launch], round_seconds: float, in_graph: bool = True
) -> float:
    """Returns the median seconds of a launch."""
    turns = card.size(math.ceil(_FEWEST_LAUNCHES / len(launches)), 1)

    def launch_all() -> None:
        for launch in itertools.chain(*[launches] * turns):
            launch()

    replay = _captured(card, launch_all) if in_graph else launch_all
    repeats = math.ceil(round_seconds / (once := _seconds(card, replay, 1)))
    count = card.size(5 if once < round_seconds else 1, 1)
    rounds = [_seconds(card, replay, repeats) for _ in range(count)]
    return statistics.median(rounds) / (turns * len(launches))


def _captured(card: Card, work: Callable[[], None]) -> Callable[[], None]:
    with card.driver.capturing() as start_graph:
        work()  # cuBLAS may not set itself up for this stream within a capture
        recorder = start_graph()
        try:
            work()
        finally:
            replay = recorder.end()
    return replay


def _seconds(card: Card, work: Callable[[], None], repeats: int) -> float:
    card.driver.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    card.driver.synchronize()
    return (time.perf_counter() - start) / repeats
