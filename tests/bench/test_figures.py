"""The arithmetic, on recorded times."""

import random

import numpy as np
import pytest

from llm_gateway.bench import results
from llm_gateway.bench.bounds import Bound, resolve
from llm_gateway.bench.outcome import Outcome
from llm_gateway.bench.search import highest_rate
from llm_gateway.bench.stream import BadStream, StreamReader
from llm_gateway.bench.workloads import arrivals


def test_the_figures_follow_vllms_definitions():
    outcomes = [
        # Five tokens in three chunks, so its TPOT is not its ITL.
        Outcome("a", 0, 1, [1.1, 1.2, 1.5], input_tokens=10, output_tokens=5, cached_tokens=8),
        Outcome("a", 2, 2, [2.3], input_tokens=10, output_tokens=1, cached_tokens=0),
        Outcome("b", 2, 2, [2.8, 3.1], input_tokens=20, output_tokens=2, cached_tokens=2),
        Outcome("a", 3, 3, [3.01, 3.02], input_tokens=9, output_tokens=2, error="cut"),
        Outcome("b", 3, 3, error="full", refused=True),
    ]
    bounds = {"a": {"ttft": 301, "tpot": 101}, "b": {"ttft": 900, "tpot": 299}}
    figures = results.summarize(outcomes, 4, bounds, [75])
    expected = {
        "completed": 3,
        "refused": 1,
        "failed": 1,
        "attainment": 2 / 5,
        "least_attainment": 0,
        "request_goodput": 2 / 4,
        "request_throughput": 3 / 4,
        "output_throughput": 8 / 4,
        "total_token_throughput": 48 / 4,
        "prefix_cache_hit_share": 10 / 40,
        "mean_ttft_ms": 400,
        "median_ttft_ms": 300,
        "p75_ttft_ms": 550,
        "mean_tpot_ms": 200,
        "std_tpot_ms": 100,
        "mean_itl_ms": 700 / 3,
        "median_e2el_ms": 500,
        "max_queue_time_ms": 1000,
        "max_output_tokens_per_s": 3,
        "max_concurrent_requests": 2,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    a, b = figures["classes"].values()
    assert (a["attainment"], a["request_goodput"], a["failed"]) == (2 / 3, 2 / 4, 1)
    assert (b["attainment"], b["refused"], b["mean_ttft_ms"]) == (0, 1, pytest.approx(800))


def test_a_ratio_is_the_median_of_the_rounds_ratios():
    first, second = ([{"output_throughput": x} for x in xs] for xs in ([1, 4, 9], [2, 1, 3]))
    ratio = results.ratios(first, second)["output_throughput"]
    assert ratio == {"median": 3, "min": 0.5, "max": 4}


def test_a_bound_for_one_class_wins_over_a_multiple():
    kinds = ["short", "long"]
    bounds = [Bound.parse(text, kinds) for text in ("short.ttft:300", "ttft:3x", "tpot:2.5x")]
    unloaded = {"short": {"ttft": 50, "tpot": 10}, "long": {"ttft": 900, "tpot": 20}}
    assert resolve(bounds, kinds, unloaded) == {
        "short": {"ttft": 300, "tpot": 25},
        "long": {"ttft": 2700, "tpot": 50},
    }


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, np.inf])
def test_arrivals_have_the_exact_rate_and_a_gammas_spread(burstiness):
    times = arrivals(20_000, 100, burstiness, random.Random(0))
    gaps = np.diff(times)
    assert times[-1] == 100
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-6)


def test_events_may_be_split_anywhere():
    events = (
        ': ping\r\n\r\ndata:{"choices":[{"delta":{"role":"assistant","content":null}}]}\r\n\r\n'
        'data: {"choices":[{"delta":{"content":"é"},"finish_reason":"stop"}]}\n\n'
        'data: {"choices":[],"usage":{"completion_tokens":7}}\n\ndata: [DONE]'
    ).encode()
    reader = StreamReader(outcome := Outcome("a", 0, 0))
    for place in range(len(events)):
        reader.feed(events[place : place + 1], place)
    reader.finish(len(events))
    assert (outcome.text, reader.usage.completion_tokens) == ("é", 7)
    assert outcome.chunks == [events.index(b"]}\r\n") + 3, events.index(b"]}\n") + 2]


@pytest.mark.parametrize(
    "line",
    [
        b'data: {"error":{"message":"no"}}',
        b"data: {",
        b'data: {"choices":[{"finish_reason":"abort"}]}',
    ],
)
def test_other_servers_failures_are_recognized(line):
    with pytest.raises(BadStream):
        StreamReader(Outcome("a", 0, 0)).feed(line + b"\n\n", 0)


@pytest.mark.parametrize("capacity", [0.13, 0.9, 1, 7.3, 500])
def test_the_search_ends_just_under_the_capacity(capacity):
    found = highest_rate(lambda rate: rate <= capacity, 1, 0.1)
    assert capacity / 1.1 < found <= capacity


def test_the_search_gives_up():
    tried = []
    assert highest_rate(tried.append, 8, 0.1) is None
    assert highest_rate(tried.append, 3, 0.1, give_up=True) is None
    assert tried == [8, 4, 2, 1, 3]
