"""Draft lengths, on a simulated device whose arithmetic is the limit from about 8 tokens a step."""

import functools
import itertools
import math

import numpy as np
import pytest

from llm_engine.scheduling.cost import StepCostModel, StepWork
from llm_engine.scheduling.output import AcceptanceCounts, ModelRunnerOutput
from llm_engine.scheduling.spec_decode.acceptance import AcceptanceEstimator
from llm_engine.scheduling.spec_decode.draft_length import DrafterInfo
from llm_proto.request import LatencySLO
from tests.engine.simulation import Simulation


def simulate(streams, acceptance, longest=11, adaptive=True, pads=False, tokens=600):
    device = Simulation(
        "fcfs", drafter=DrafterInfo(longest, adaptive=adaptive, entries=256, pads=pads)
    )
    device.acceptance = acceptance if callable(acceptance) else lambda request: acceptance
    for _ in range(streams):
        device.add(8, tokens)
    device.run()
    return device


@functools.cache
def seconds_at_fixed_lengths(streams, acceptance):
    return [simulate(streams, acceptance, length, False).now for length in (0, 1, 3, 11)]


def lengths(plans):
    return np.array([plan.drafts.most.mean() if plan.drafts else 0 for plan in plans])


@pytest.mark.parametrize("pads", [False, True])
@pytest.mark.parametrize("streams", [1, 4, 32])
@pytest.mark.parametrize("acceptance", [0.0, 0.3, 0.7, 0.95])
def test_it_is_never_slower_than_none_and_near_the_best_fixed_length(streams, acceptance, pads):
    adaptive = simulate(streams, acceptance, pads=pads).now
    none, *fixed = seconds_at_fixed_lengths(streams, acceptance)
    assert adaptive < none / 0.97
    assert adaptive < min(fixed) / 0.85


def test_there_are_no_drafts_while_the_batch_is_bound_by_arithmetic_and_some_after():
    device = simulate(48, 0.7, tokens=200)
    assert lengths(plan for plan in device.plans if len(plan) == 48).mean() < 0.05
    device.plans.clear()
    device.add(8, 200)
    device.run()
    assert lengths(device.plans).mean() > 2


def test_each_request_gets_its_own_length():
    device = simulate(2, lambda request: 0.95 * request.id)
    poor, good = np.mean(
        [p.drafts.most for p in device.plans[20:] if p.drafts and len(p) == 2], axis=0
    )
    assert poor < 1 < 4 < good


def test_a_request_that_becomes_predictable_is_tried_again():
    device = Simulation("fcfs", drafter=DrafterInfo(11, entries=256, pads=False))
    fate = device.add(8, 2000)
    device.acceptance = lambda request: 0.95 * (len(fate.times) > 500)
    device.run()
    assert lengths(device.plans[100:450]).mean() < 0.5
    assert len(device.plans) < 900


@pytest.mark.parametrize("streams", [1, 4])
def test_drafts_leave_a_stream_its_tpot_bound(streams):
    def steps(tpot):
        device = Simulation("slo", noise=0, drafter=DrafterInfo(11, entries=256, pads=False))
        device.acceptance = lambda request: 0.97
        for _ in range(streams):
            device.add(8, 600, LatencySLO(9, tpot))
        device.run()
        return [device.seconds[plan.number] for plan in device.plans[10:] if plan.drafts]

    assert max(steps(0.02)) <= 0.02 < max(steps(1))


class SelfDrafting(Simulation):
    """A large model. It finds a match with the chance `matches`, and its copy is often right."""

    def __init__(self, matches, has_copy, pass_seconds=0.04, rate=0.85):
        priors = (0.85 * has_copy, 0.9)
        info = DrafterInfo(11, priors, has_copy, has_copy, steadiness=4, entries=256, pads=False)
        super().__init__("fcfs", drafter=info)
        self.matches, self.pass_seconds, self.rates = matches, pass_seconds, (rate, 0.95)

    def time_of(self, plan, ends):
        widths = plan.drafts.widths if plan.drafts else np.zeros((len(plan), 2), int)
        found = np.array([self.random.random() < self.matches for _ in widths])
        self.grades = (found & ((widths[:, 1] > 0) | (widths[:, 0] == 0))).astype(int)
        self.drafted = widths[np.arange(len(plan)), self.grades]
        own = self.drafted[self.grades == 0]
        rows = [np.count_nonzero(own > depth) for depth in range(own.max(initial=0))]
        passes = sum(math.hypot(self.pass_seconds, 0.006 * count) for count in rows)
        return passes + math.hypot(0.1, 0.012 * (plan.counts.sum() + self.drafted.sum()))

    def sample(self, plan, masks):
        accepted = np.array(
            [
                next((i for i in range(count) if self.random.random() >= self.rates[grade]), count)
                for count, grade in zip(self.drafted, self.grades, strict=True)
            ]
        )
        outcomes = AcceptanceCounts(self.drafted, accepted, self.grades) if plan.drafts else None
        result = ModelRunnerOutput(
            np.zeros(len(plan) + accepted.sum(), np.int32), acceptance=outcomes
        )
        return self.once_free(result)

    def seconds_for(self, streams, requests):
        start = self.now
        for _ in range(requests):
            for _ in range(streams):
                self.add(8, 96)
            self.run()
        return self.now - start


def gain_of_the_copy(streams, matches, requests=8, **device):
    without, with_copy = (
        SelfDrafting(matches, has_copy, **device).seconds_for(streams, requests)
        for has_copy in (False, True)
    )
    return without / with_copy


def test_a_copy_gains_where_there_are_no_matches_and_loses_nothing_where_there_are():
    assert gain_of_the_copy(1, matches=0) > 1.25
    assert gain_of_the_copy(1, matches=0.9, requests=24) > 0.95


@pytest.mark.parametrize("streams", [2, 4, 8, 32])
def test_a_copy_costs_a_batch_nothing(streams):
    assert gain_of_the_copy(streams, matches=0.05, requests=3) > 0.97


@pytest.mark.parametrize("device", [{"pass_seconds": 0.09}, {"rate": 0.3}], ids=str)
def test_a_copy_that_is_slow_or_wrong_is_left_alone(device):
    assert gain_of_the_copy(1, matches=0, **device) > 0.95


def test_in_a_worker_a_newcomer_waits_for_only_one_step_with_passes():
    device = SelfDrafting(matches=0, has_copy=True)
    device.scheduler.enable_fairness()
    device.seconds_for(1, 1)
    waits = [
        after.planned_at - plan.planned_at - device.seconds[plan.number]
        for plan, after in itertools.pairwise(device.plans)
        if plan.work.passes
    ]
    assert len(waits) > 10
    assert min(waits) > -1e-9  # nothing is planned before such a step has ended


def test_the_first_passes_are_priced_at_once_however_old_the_cost_model_is():
    cost, streams = StepCostModel(), StepWork(3, 3, 300, 300)
    for _ in range(70):
        cost.observe(streams, cost.predict(streams), 0.1)
    drafting = StepWork(1, 1, 100, 100).drafting(2, 100, passes=2, fed=2)
    cost.observe(drafting, cost.predict(drafting), 0.2)
    assert [cost.predict(streams), cost.predict(drafting)] == pytest.approx([0.1, 0.2], rel=0.03)


def test_a_long_time_with_no_match_does_not_rule_out_the_next_request():
    acceptance, no_match = (
        AcceptanceEstimator(1, (0.0, 0.9)),
        AcceptanceCounts(*np.zeros((3, 1), np.int32)),
    )
    for _ in range(200):
        acceptance.observe(np.array([0]), no_match)
    assert acceptance.grade_frequencies[1] < 0.001
    acceptance.forget(0)
    assert acceptance.grade_frequencies[1] > 0.05
