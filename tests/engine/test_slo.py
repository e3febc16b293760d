"""The step-cost model and the slo policy, on a simulated device and clock."""

import functools
import math

import numpy as np
import pytest

from llm_engine.scheduling.cost import StepWork
from llm_proto.request import LatencySLO
from tests.engine.simulation import Simulation


@functools.cache
def mixed(policy, rate):
    simulation = Simulation(policy, **({"max_num_batched_tokens": 40} if policy == "fcfs" else {}))
    return simulation, *simulation.mixed(rate, 100 / rate)


def good(fates):
    return np.mean([fate.is_good for fate in fates])


def test_overload_keeps_each_class_its_goodput_where_fcfs_collapses():
    (_, short, long), (_, fcfs_short, _) = mixed("slo", 2.0), mixed("fcfs", 2.0)
    assert good(short) > 0.85 > 0.4 > good(fcfs_short)
    assert good(long) > 0.55
    # What it cannot serve in time it refuses; and what it accepts, it serves in time.
    accepted = [fate for fate in short + long if not fate.refusal]
    assert len(accepted) < len(short + long)
    assert good(accepted) > 0.97
    gaps = np.concatenate([np.diff(f.times) / f.request.bounds.tpot for f in accepted])
    assert np.percentile(gaps, 99) < 1.25


def test_a_light_load_is_all_served_in_time():
    _, short, long = mixed("slo", 0.3)
    assert good(short + long) == 1


def test_the_model_predicts_shapes_that_it_has_not_seen():
    cost = mixed("slo", 2.0)[0].scheduler.meter.cost
    exact = Simulation("fcfs", noise=0)
    for length in (700, 200, 1500, 30, *[90] * 20):
        exact.add(length, 20, at=exact.now + 0.3)
    exact.run()
    taken = [exact.seconds[plan.number] for plan in exact.plans]
    errors = [abs(cost.predict(p.work) / t - 1) for p, t in zip(exact.plans, taken, strict=True)]
    assert np.median(errors) < 0.15
    assert 0.03 < cost.error < 0.15  # the device's noise is in it


def test_the_model_follows_the_machine_and_shrugs_off_a_hiccup():
    simulation = Simulation(noise=0)
    predict = functools.partial(simulation.scheduler.meter.cost.predict, StepWork().plus(0, 384))
    simulation.add(10, 1500)
    simulation.run(simulation.now + 10)
    before = predict()
    assert before == pytest.approx(0.56, rel=0.15)  # hundreds of decodes have not erased it
    simulation.now += 60  # as if the process had been stopped
    simulation.run(simulation.now + 0.3)
    assert predict() == pytest.approx(before, rel=0.1)
    simulation.slowness = 2
    simulation.run(simulation.now + 0.6)
    assert predict() == pytest.approx(2 * before, rel=0.15)


@pytest.mark.parametrize("tpot", [0.05, 0.2])
def test_chunks_are_as_large_as_the_streams_bound_allows(tpot):
    simulation = Simulation(noise=0)
    stream = simulation.add(10, 300, LatencySLO(tpot=tpot))
    long = simulation.add(1900, 1, at=simulation.now + 0.2)
    simulation.run()
    assert long.times[0] < stream.times[-1]
    assert 0.6 * tpot < np.diff(stream.times).max() < 1.1 * tpot


def test_the_least_slack_goes_first_even_past_a_prompt_under_way():
    simulation = Simulation(max_num_batched_tokens=32)
    fates = [
        simulation.add(300, 1, LatencySLO(ttft), at=simulation.now + 0.05) for ttft in (20, 9, 3)
    ]
    simulation.run()
    assert fates[2].times < fates[1].times < fates[0].times


def test_a_request_with_no_bound_is_never_refused_and_never_starves():
    simulation = Simulation()
    start, patient = simulation.now, None
    for i in range(500):  # half again as many as it can take
        simulation.add(100, 1, LatencySLO(1.0), at=start + i * 0.09)
        patient = simulation.add(1000, 1) if i == 30 else patient
    assert 10 < patient.ttft < 33
    assert any(fate.refusal for fate in simulation.fates)


def test_a_refusal_says_why_and_when_to_come_back():
    simulation = Simulation()
    fates = [simulation.add(1000, 1, LatencySLO(4.5)) for _ in range(3)]
    refusal = fates[2].refusal
    assert [bool(fate.refusal) for fate in fates] == [False, False, True]
    assert (refusal.reason, "TTFT bound of 4,500 ms" in str(refusal)) == ("slo", True)
    again = simulation.add(1000, 1, LatencySLO(4.5), at=simulation.now + 2 * refusal.retry_after)
    simulation.run()
    assert good([*fates[:2], again]) == 1


def test_a_cached_prompt_is_accepted_where_a_new_one_is_not():
    simulation = Simulation()
    prompt = simulation.add(1000, 1).request.prompt
    simulation.run()
    assert simulation.add(1000, 1, LatencySLO(0.3)).refusal
    assert not simulation.add(prompt, 1, LatencySLO(0.3)).refusal


def test_streams_are_accepted_only_while_all_keep_their_tpot():
    simulation = Simulation()
    fates = [simulation.add(2, 200, LatencySLO(tpot=0.05)) for _ in range(60)]
    unbounded = [simulation.add(2, 100, at=simulation.now) for _ in range(60)]
    simulation.run()
    accepted = [fate for fate in fates if not fate.refusal]
    assert 12 < len(accepted) < 30
    assert "TPOT" in str(fates[-1].refusal)
    assert good(accepted + unbounded) == 1


@pytest.mark.parametrize("limit", [{"max_num_seqs": 2}, {"blocks": 70}])
def test_the_wait_for_a_slot_or_for_blocks_counts(limit):
    simulation = Simulation(**limit)
    simulation.add(2, 300)
    simulation.run()
    for _ in range(2):
        simulation.add(400, 150)
    simulation.run(simulation.now + 1.5)
    assert simulation.add(300, 1, LatencySLO(1.2)).refusal
    patient = simulation.add(300, 1, LatencySLO(8))
    simulation.run()
    assert 1.2 < patient.ttft < 8


def test_an_impossible_bound_does_not_slow_the_others():
    simulation = Simulation()
    assert simulation.add(10, 1, LatencySLO(0.001, math.inf)).refusal
    simulation.add(1024, 1)
    simulation.run()
    assert [plan.work.tokens for plan in simulation.plans] == [512, 512]
