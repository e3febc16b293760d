"""Plots step time and throughput against batch size, with the roofline."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter


def plot_steps(results: dict[str, Any], path: str) -> None:
    sizes, step, reading, computing = (
        np.array([row[key] for row in results["steps"]])
        for key in ("batch_size", "step_ms", "bandwidth_ms", "arithmetic_ms")
    )
    roof, ridge = np.maximum(reading, computing), results["ridge_batch_size"]
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(f"{results['model']}: decode after {results['input_len']:,} tokens")
    times, rates = figure.subplots(1, 2)
    times.plot(sizes, step, "o-", label="Measured")
    times.plot(sizes, roof, "k-", label="Roofline")
    times.plot(sizes, reading, "C1:", label="Reading weights and KV")
    times.plot(sizes, computing, "C2:", label="Arithmetic")
    rates.plot(sizes, 1000 * sizes / step, "o-", sizes, 1000 * sizes / roof, "k-")
    for axes, name in ((times, "Step time, ms"), (rates, "Tokens/s")):
        if ridge and sizes[0] <= ridge <= sizes[-1]:
            axes.axvline(ridge, color="grey", linestyle="--", label=f"Ridge: {ridge:,.1f}")
        if full := results["saturation_batch_size"]:
            axes.axvline(full, color="C3", linestyle="--", label=f"Saturation: {full:,}")
        axes.set(xscale="log", yscale="log", xlabel="Batch size", ylabel=name)
        axes.set_xticks(sizes, map(str, sizes))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(*times.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=120)
