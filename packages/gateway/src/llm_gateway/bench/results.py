"""Summarizes outcomes as figures, under vLLM's keys."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llm_gateway.bench.bounds import Latencies
from llm_gateway.bench.outcome import Outcome

Figures = dict[str, Any]

METRICS = ("ttft", "tpot", "itl", "e2el")


def summarize(
    outcomes: Sequence[Outcome],
    seconds: float,
    bounds: Mapping[str, Latencies],
    percentiles: Sequence[float],
) -> Figures:
    """The whole run's figures, with those of each class under `classes`."""
    classes = {
        kind: _figures([o for o in outcomes if o.kind == kind], seconds, bounds, percentiles)
        for kind in bounds
    }
    return {
        "duration": seconds,
        **_figures(outcomes, seconds, bounds, percentiles),
        **_peaks([outcome for outcome in outcomes if not outcome.error]),
        "least_attainment": min(
            (each["attainment"] for each in classes.values() if each["num_prompts"]), default=0
        ),
        "max_queue_time_ms": 1000 * max((o.sent - o.due for o in outcomes), default=0),
        "error_counts": dict(Counter(o.error for o in outcomes if o.error).most_common()),
        "classes": classes,
    }


def details(outcomes: Sequence[Outcome]) -> Figures:
    """A list for each figure, with an entry for each request. Times are in seconds."""
    return {
        "request_classes": [o.kind for o in outcomes],
        "input_lens": [o.input_tokens for o in outcomes],
        "output_lens": [o.output_tokens for o in outcomes],
        "start_times": [o.sent for o in outcomes],
        "queue_times": [o.sent - o.due for o in outcomes],
        "ttfts": [0 if o.error else o.chunks[0] - o.sent for o in outcomes],
        "itls": [np.diff(o.chunks).tolist() for o in outcomes],
        "latencies": [0 if o.error else o.chunks[-1] - o.sent for o in outcomes],
        "generated_texts": [o.text for o in outcomes],
        "errors": [o.error for o in outcomes],
    }


def best_point(points: Sequence[Figures], attainment: float) -> Figures | None:
    """The highest rate, and then the most goodput, at which every class has that attainment."""
    sustained = [point for point in points if point["least_attainment"] >= attainment]
    return max(
        sustained, key=lambda p: (float(p["request_rate"]), p["request_goodput"] or 0), default=None
    )


def medians(rounds: Sequence[Figures]) -> Figures:
    """The median of each figure over the rounds. One that served nothing has no latencies."""
    middle: Figures = {}
    for key, first in rounds[0].items():
        values = [each[key] for each in rounds if isinstance(each[key], int | float)]
        if key == "classes":
            middle[key] = {kind: medians([each[key][kind] for each in rounds]) for kind in first}
        elif values or first is None:
            middle[key] = statistics.median(values) if values else None
    return middle


def ratios(first: Sequence[Figures], second: Sequence[Figures]) -> dict[str, Figures]:
    """The first server's rates and latencies over the second's, taken round by round."""
    found = {}
    for key in first[0]:
        pairs = [(a[key], b[key]) for a, b in zip(first, second, strict=True)]
        is_compared = key.endswith(("throughput", "goodput", *(f"{m}_ms" for m in METRICS)))
        if is_compared and (each := [a / b for a, b in pairs if a is not None and b]):
            found[key] = {"median": statistics.median(each), "min": min(each), "max": max(each)}
    return found


def _figures(
    outcomes: Sequence[Outcome],
    seconds: float,
    bounds: Mapping[str, Latencies],
    percentiles: Sequence[float],
) -> Figures:
    served = [outcome for outcome in outcomes if not outcome.error]
    good = sum(outcome.meets(bounds[outcome.kind]) for outcome in outcomes)
    read, written = sum(o.input_tokens for o in served), sum(o.output_tokens for o in served)
    cached = [o.cached_tokens for o in served if o.cached_tokens is not None]
    refused = sum(outcome.refused for outcome in outcomes)
    figures: Figures = {
        "num_prompts": len(outcomes),
        "completed": len(served),
        "refused": refused,
        "failed": len(outcomes) - len(served) - refused,
        "good": good,
        "short_replies": sum(outcome.is_short for outcome in served),
        "attainment": good / len(outcomes) if outcomes else None,
        "total_input_tokens": read,
        "total_output_tokens": written,
        "prefix_cache_hit_share": sum(cached) / read if cached else None,
        "request_throughput": len(served) / seconds,
        "request_goodput": good / seconds if any(bounds.values()) else None,
        "input_throughput": sum(o.inputs for o in served) / seconds or None,
        "audio_throughput": sum(o.audio_seconds for o in served) / seconds or None,
        "output_throughput": written / seconds,
        "total_token_throughput": (read + written) / seconds,
    }
    samples = {
        "ttft": [o.latencies()["ttft"] for o in served],
        "tpot": [o.latencies()["tpot"] for o in served if o.output_tokens > 1],
        "itl": 1000 * np.concatenate([[], *(np.diff(o.chunks) for o in served)]),
        "e2el": [o.latencies()["e2el"] for o in served],
    }
    for metric in METRICS:
        ms = np.asarray(samples[metric])
        names = ["mean", "median", "std", *(f"p{p:g}" for p in percentiles)]
        values = [None] * len(names)
        if ms.size:
            spread = np.percentile(ms, percentiles)
            values = np.array([ms.mean(), np.median(ms), ms.std(), *spread]).tolist()
        figures |= {f"{name}_{metric}_ms": v for name, v in zip(names, values, strict=True)}
    return figures


def _peaks(served: Sequence[Outcome]) -> Figures:
    """The most chunks, and requests under way, in any whole second, as vLLM counts them."""
    origin = min((outcome.sent for outcome in served), default=0)
    chunks = Counter(int(at - origin) for outcome in served for at in outcome.chunks)
    active = Counter(
        second
        for outcome in served
        for second in range(int(outcome.sent - origin), int(outcome.chunks[-1] - origin) + 1)
    )
    return {
        "max_output_tokens_per_s": max(chunks.values(), default=0),
        "max_concurrent_requests": max(active.values(), default=0),
    }
