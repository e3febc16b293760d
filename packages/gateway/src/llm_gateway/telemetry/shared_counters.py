"""Counters and histograms in memory that a gateway's processes share.

prometheus-client's own take a lock for each update, which is too slow for every token, and need a
folder of files to work across processes.
"""

import bisect
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

Labels = dict[str, str]


class Series(NamedTuple):
    """One counter or histogram, and its place in a row."""

    name: str
    help: str
    start: int  # its first cell in a row
    buckets: Sequence[float] = ()  # a histogram has a cell for each, for the rest, and for the sum
    label: str = ""
    values: Sequence[str] = ("",)  # a counter has a cell for each value of its label


class CounterLayout:
    """Assigns each series its cells in a row."""

    def __init__(self) -> None:
        self.series: list[Series] = []
        self.cells = 0

    def counter(self, name: str, text: str, label: str = "", *values: str) -> Series:
        series = Series(name, text, self.cells, (), label, values or ("",))
        return self._add(series, len(series.values))

    def histogram(self, name: str, text: str, buckets: Sequence[float]) -> Series:
        return self._add(Series(name, text, self.cells, buckets), len(buckets) + 2)

    def _add(self, series: Series, cells: int) -> Series:
        self.series.append(series)
        self.cells += cells
        return series


class CounterRow:
    """The cells of all series under one set of labels. Only one process writes a row."""

    def __init__(self, cells: "memoryview[float]") -> None:
        self._cells = cells

    def add(self, series: Series, amount: float = 1, value: str = "") -> None:
        self._cells[series.start + series.values.index(value)] += amount

    def observe(self, series: Series, value: float) -> None:
        self._cells[series.start + bisect.bisect_left(series.buckets, value)] += 1
        self._cells[series.start + len(series.buckets) + 1] += value


class SharedCounters:
    """Numbered rows, each in a copy for every process. Make it before they fork.

    A row takes memory only once it is used.
    """

    def __init__(self, layout: CounterLayout, rows: int, processes: int) -> None:
        self._layout = layout
        memory = mmap.mmap(-1, 8 * rows * processes * layout.cells)
        self._cells = np.frombuffer(memory).reshape(rows, processes, layout.cells)
        self._used = np.frombuffer(mmap.mmap(-1, rows), np.bool_)

    def row(self, number: int, process: int) -> CounterRow:
        self._used[number] = True
        return CounterRow(self._cells[number, process].data)

    def totals(self) -> Iterator[tuple[int, NDArray[np.float64]]]:
        for number in np.flatnonzero(self._used).tolist():
            yield number, self._cells[number].sum(axis=0)


def families(
    layout: CounterLayout, rows: Sequence[tuple[Labels, NDArray[np.float64]]]
) -> Iterator[Metric]:
    names = list(rows[0][0]) if rows else []
    for series in layout.series:
        if series.buckets:
            histogram = HistogramMetricFamily(series.name, series.help, labels=names)
            for labels, cells in rows:
                *counts, total = cells[series.start :][: len(series.buckets) + 2].tolist()
                buckets = cumulative(series.buckets, counts)
                histogram.add_metric([*labels.values()], buckets, total)
            yield histogram
        else:
            counter = CounterMetricFamily(series.name, series.help, labels=[*names, series.label])
            for (labels, cells), (i, value) in itertools.product(rows, enumerate(series.values)):
                counter.add_metric(
                    [*labels.values(), *filter(None, [value])], cells[series.start + i]
                )
            yield counter


def cumulative(bounds: Sequence[float], counts: Sequence[float]) -> list[tuple[str, float]]:
    """A histogram's buckets. `counts` has one more than `bounds`: the values above the last."""
    names = [*map(floatToGoString, bounds), "+Inf"]
    return list(zip(names, itertools.accumulate(counts), strict=True))
