"""Plots latency against throughput."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from llm_gateway.bench.results import Figures


def plot_sweep(curves: Mapping[str, Sequence[Figures]], tail: str, title: str, path: Path) -> None:
    """Plot a curve for each server, a point for each load. `tail` is a percentile, as p99."""
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    figure.suptitle(title)
    *latencies, attained = figure.subplots(1, 3)
    for index, (url, points) in enumerate(curves.items()):
        color, rates = f"C{index}", [point["output_throughput"] for point in points]
        for axes, metric in zip(latencies, ("ttft", "tpot"), strict=True):
            for statistic, style in (("median", "o-"), (tail, "x--")):
                ms = [point[f"{statistic}_{metric}_ms"] for point in points]
                axes.plot(rates, ms, style, color=color, label=f"{url} {statistic}")
            for rate, point in zip(rates, points, strict=True):
                if median := point[f"median_{metric}_ms"]:
                    axes.annotate(
                        point["load"], (rate, median), (4, -11), textcoords="offset points", size=8
                    )
            axes.set(xlabel="Output tokens/s", ylabel=f"{metric.upper()}, ms")
        shares = [100 * point["least_attainment"] for point in points]
        attained.plot([point["load"] for point in points], shares, "o-", color=color)
    attained.set(xlabel="Offered load", ylabel="Attainment of the worst class, %", ylim=(0, 105))
    for axes in latencies:
        axes.set_ylim(bottom=0)
        axes.margins(x=0.12)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    latencies[0].legend(fontsize=8)
    figure.savefig(path, dpi=120)
