"""With no flags, a large call holds up nobody and is not starved. The time is simulated."""

import math

import numpy as np
import pytest

from llm_engine.worker.loop import EngineLoop
from llm_proto import SamplingParams
from llm_proto.errors import Unavailable
from llm_proto.media import Media
from llm_proto.request import Limits, Request
from llm_proto.settings import Capacity
from tests.engine.simulation import Simulation

# Seconds to read the weights, and for each token, row of logits, and pair in attention.
SMALL_MODEL = 0.012, 8e-4, 3e-4, 2.5e-7
LARGE_MODEL = 0.13, 0.015, 1e-3, 1e-6
GPU = 0.006, 2.6e-5, 2e-6, 1e-9
ONE = SamplingParams(max_tokens=1)
ENCODER = {"needs_whole_prompt": True, "limits": Limits(1000, 512, 10**6, "embed")}


class Worker(Simulation):
    """A fresh one. Its device overlaps nothing, so a smaller step loses all that it can."""

    def __init__(self, prices=SMALL_MODEL, policy="fcfs", shared=True, **settings):
        super().__init__(policy, **settings)
        self.prices, self.encoded = prices, set()
        self.loop = EngineLoop(self.engine, 256) if shared else None

    def time_of(self, plan, ends):
        rows = len(plan) + sum(len(span.targets) for span in plan.prompt_spans)
        images = {i.digest for c in plan.media_chunks for i in c.media if i.position < c.end}
        tokens = plan.counts.sum() + 1024 * len(images - self.encoded)
        self.encoded |= images
        return np.dot(self.prices, [1, tokens, rows, plan.counts @ (ends - plan.counts / 2)])


def pictures(count):
    pixels = (np.full((1, 1, 3), shade, np.uint8) for shade in range(count))
    return tuple(Media.of("image", each, 64 * i, 64) for i, each in enumerate(pixels))


def end(fates):
    return max(fate.times[-1] for fate in fates)


def calls(count, *args, **fields):
    return lambda worker: [f for _ in range(count) for f in worker.call(*args, at=0, **fields)]


LARGE = {
    "a long prompt": ({}, calls(1, [7000], ONE)),
    "on a large model": ({"prices": LARGE_MODEL}, calls(1, [7000], ONE)),
    "under priority": ({"policy": "priority"}, calls(1, [7000], ONE)),
    "several": ({}, calls(4, [3000], ONE)),
    "more than the pool holds": ({"blocks": 500}, calls(4, [3000], ONE)),
    "prompt logprobs": ({}, calls(1, [7000], SamplingParams(max_tokens=1, prompt_logprobs=0))),
    "embeddings": ({"served": ENCODER}, calls(1, [100] * 100, ONE)),
    "embeddings in calls of one": ({"served": ENCODER}, calls(60, [250], ONE)),
    "images": (
        {"served": {"token_patches": {"image": 16}}},
        calls(1, [840], ONE, media=pictures(13)),
    ),
    "choices in every slot": (
        {"max_num_seqs": 16},
        calls(1, [9], SamplingParams(max_tokens=99), n=16),
    ),
    "prompts for many rounds": (
        {"max_num_seqs": 16},
        calls(1, [9] * 48, SamplingParams(max_tokens=40)),
    ),
    "prompts in every block": ({"blocks": 64}, calls(1, [33] * 40, SamplingParams(max_tokens=60))),
    "on a GPU": (
        {"prices": GPU, "served": {"capacity": Capacity(1024, 8192)}},
        calls(6, [7000], ONE),
    ),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_short_request_waits_a_tenth_of_a_large_ones_time_at_most(kind):
    settings, send = LARGE[kind]

    def share(moment, **more):
        worker = Worker(**settings, **more)
        large, short = send(worker), worker.add(5, 1, at=moment)
        worker.run()
        return short.ttft / end(large), end(large)

    before, seconds = share(1e-3, shared=False)
    assert before > 0.2
    for moment in (1e-3, *np.linspace(0.1, 0.9, 4) * seconds):
        after, slower = share(moment)
        assert after < 0.1
        assert slower < 1.08 * seconds


@pytest.mark.parametrize("prices", [SMALL_MODEL, LARGE_MODEL])
def test_streams_keep_moving_beside_a_long_prompt(prices):
    def slowdown(**more):
        worker = Worker(prices, **more)
        stream = worker.add(5, 400)
        long = worker.add(7000, 1, at=20 * prices[0])
        worker.run()
        assert long.times[0] < stream.times[-1]
        gaps = np.diff(stream.times)
        return gaps.max() / np.median(gaps[-20:]), long.ttft

    (gap, ttft), (gap_before, ttft_before) = slowdown(), slowdown(shared=False)
    assert gap < 18 < 70 < gap_before
    assert ttft < 1.15 * ttft_before


@pytest.mark.parametrize("prices", [SMALL_MODEL, LARGE_MODEL])
@pytest.mark.parametrize("load", [(2, 1024, 1), (8, 32, 96), (32, 32, 64), (1, 6000, 1)])
def test_throughput_is_kept(prices, load):
    clients, prompt, output = load

    def seconds(**more):
        worker = Worker(prices, noise=0, **more)
        for _ in range(3):
            start = worker.now
            for i in range(clients):
                worker.add(prompt, output, at=start + i * 0.002)
            worker.run()
        return worker.now

    assert seconds() < 1.02 * seconds(shared=False)


def test_calls_of_a_like_size_finish_in_order_and_the_first_is_not_slowed():
    worker = Worker(noise=0)
    sent = [worker.call([length] * 4, ONE, at=0) for length in (500, 450, 400, 480, 350)]
    worker.run()
    ends = [end(fates) for fates in sent]
    assert ends == sorted(ends)
    assert ends[0] < 0.3 * ends[-1]


@pytest.mark.parametrize(
    ("settings", "small", "output", "every"),
    [
        ({}, 100, 1, 0.06),  # more tokens than the device can take
        ({}, 2, 1, 0.01),  # one in every step
        ({"max_num_seqs": 4}, 2, 20, 0.05),  # for every slot
        ({"blocks": 140}, 60, 20, 0.1),  # for the blocks that it needs
    ],
)
def test_a_flow_of_small_requests_does_not_starve_a_large_one(settings, small, output, every):
    worker = Worker(**settings)
    first, large = worker.add(1500, 1), worker.add(2000, 1, at=0)
    flow = [worker.add(small, output, at=at) for at in np.arange(every, 12, every)]
    assert flow[0].times < first.times < large.times
    assert large.ttft < 8.5  # the two take 3.7 s alone


def test_small_streams_take_half_of_a_large_calls_slots_and_no_more():
    worker = Worker(max_num_seqs=16)
    large = worker.call([9] * 64, SamplingParams(max_tokens=500))
    small = [worker.add(5, 500, at=0.5) for _ in range(12)]
    worker.run(3)
    assert [bool(fate.times) for fate in small] == [True] * 8 + [False] * 4
    assert sum(fate.times[-1] > 2.9 for fate in large if fate.times) == 8
    assert worker.scheduler.stats.preemptions == 8


def test_a_small_stream_is_not_the_one_to_lose_its_blocks_to_a_large_call():
    worker = Worker(blocks=40)
    worker.call([9] * 16, SamplingParams(max_tokens=100))
    small = worker.add(5, 100, at=0.2)
    worker.run()
    assert worker.scheduler.stats.preemptions > 5
    assert np.diff(small.times).max() < 0.2


def test_a_less_urgent_request_does_not_overtake():
    worker = Worker(policy="priority")
    large, (small,) = worker.add(3000, 1), worker.call([5], ONE, at=0.1, priority=1)
    worker.run()
    assert large.times <= small.times


def test_a_cached_prompt_is_short_and_a_copy_of_one_under_way_is_computed_once():
    worker = Worker()
    known = worker.add(5000, 1).request.prompt
    worker.run()
    large, start = worker.add(6000, 1), worker.now
    again = worker.add(known, 1, at=start + 1)
    worker.add(large.request.prompt, 1, at=start + 6)
    assert not large.times
    worker.run()
    assert again.ttft < 0.1 * large.ttft
    assert worker.scheduler.stats.tokens <= 11_000 + 2 * 16


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"max_num_batched_tokens": 1000}, [1000] * 4),
        ({"long_prefill_token_threshold": 100}, [100] * 40),
    ],
)
def test_the_flags_fix_a_prompts_chunks(settings, counts):
    worker = Worker(**settings)
    worker.add(4000, 1)
    worker.run()
    assert [plan.work.tokens for plan in worker.plans] == counts


def test_an_encoders_inputs_are_never_cut():
    worker = Worker(served=ENCODER)
    lengths = [[500, 3, 200, 511, 90] * 8, [7], [300, 2]]
    fates = [fate for i, each in enumerate(lengths) for fate in worker.call(each, ONE, at=i)]
    worker.run()
    assert all(fate.ttft < math.inf for fate in fates)
    assert all(plan.samples.all() for plan in worker.plans)


def test_large_calls_leave_places_in_the_queue():
    loop = Worker().loop

    def submit(count):
        loop.submit([Request(0, np.int32([1]), ONE)] * count, [None] * count, 0, False, print)

    submit(128)
    with pytest.raises(Unavailable, match="queue is full"):
        submit(128)
    for count in (124, 1, 1, 1, 1):
        submit(count)
    with pytest.raises(Unavailable, match="queue is full"):
        submit(1)
