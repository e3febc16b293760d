"""Recurrent states under load, where a state is as large as 1,600 tokens of KV."""

import numpy as np

from llm_engine.scheduling.cache.recurrent import StateSpec
from llm_proto import SamplingParams
from llm_proto.request import LatencySLO
from tests.engine.simulation import Simulation

STATE = StateSpec(live=100, checkpoint=100, lanes=4)


def test_a_full_pool_keeps_the_checkpoint_of_a_system_prompt():
    simulation, random = Simulation("fcfs", 1200, state=STATE), np.random.default_rng(0)
    system = random.integers(1000, size=1000).tolist()
    for _ in range(30):
        simulation.add(system + random.integers(1000, size=100).tolist(), random.integers(50, 150))
    simulation.run()
    starts = [arrival.computed for plan in simulation.plans for arrival in plan.arrivals]
    assert [start for start in starts if start < 976] == [0]
    assert simulation.scheduler.stats.free_blocks == 1200


def test_choices_that_wait_for_a_checkpoint_lose_neither_slots_nor_blocks_to_later_requests():
    for limit in ({"max_num_seqs": 4}, {"blocks": 560}):
        simulation = Simulation("priority", state=STATE, **limit)
        urgent = simulation.call([200], SamplingParams(max_tokens=50), n=4)
        later = simulation.call([20, 20, 20], SamplingParams(max_tokens=60), priority=10)
        simulation.run()
        assert max(fate.ttft for fate in urgent) < min(fate.ttft for fate in later)


def test_the_states_of_small_requests_do_not_keep_a_large_one_out():
    simulation = Simulation("fcfs", 1200, state=STATE)
    simulation.scheduler.enable_fairness()
    for number in range(300):
        last = simulation.add(20, 40 + number % 23, at=number * 0.08)
        if number == 30:
            large = simulation.add(7000, 4)
    simulation.run()
    starts = [arrival.request.id for plan in simulation.plans for arrival in plan.arrivals]
    assert starts.index(large.request.id) < last.request.id / 4


def test_a_request_whose_state_fits_is_not_refused():
    simulation = Simulation("slo", 450, state=STATE)
    simulation.add(20, 500)
    fate = simulation.add(20, bounds=LatencySLO(1, 1), at=simulation.now + 1)
    simulation.run()
    assert fate.is_good
