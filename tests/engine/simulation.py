"""The real scheduler on a simulated device and clock, so that minutes of load take a moment."""

import math
import random
from dataclasses import dataclass, field

import numpy as np

from llm_engine.engine import Engine
from llm_engine.scheduling.cache.block_pool import BlockPool
from llm_engine.scheduling.cache.manager import KVCacheManager
from llm_engine.scheduling.cache.specs import FullAttentionSpec
from llm_engine.scheduling.output import AcceptanceCounts, ModelRunnerOutput
from llm_engine.scheduling.registry import SchedulerConfig, build_scheduler
from llm_engine.worker.calibration import CostCalibrator
from llm_proto import SamplingParams
from llm_proto.errors import Unavailable
from llm_proto.request import UNBOUNDED, LatencySLO, Limits, Request
from llm_proto.settings import Capacity, EngineSettings
from llm_proto.step import Logprobs


@dataclass
class Fate:
    request: Request
    arrived: float
    times: list = field(default_factory=list)
    refusal: Unavailable | None = None

    @property
    def ttft(self):
        return self.times[0] - self.arrived if self.times else math.inf

    @property
    def tpot(self):
        return np.diff(self.times).mean() if len(self.times) > 1 else 0

    @property
    def is_good(self):
        bounds = self.request.bounds
        return bool(self.times) and self.ttft <= bounds.ttft and self.tpot <= bounds.tpot


class Simulation:
    """The device is like two CPU cores. Its costs have a form that the model's features lack."""

    stages = 1

    def __init__(
        self,
        policy="slo",
        blocks=10**5,
        noise=0.07,
        drafter=None,
        served=None,
        state=None,
        **settings,
    ):
        """`served` has the fields of `SchedulerConfig` that differ."""
        settings = EngineSettings(scheduling_policy=policy, **settings)
        tables = KVCacheManager(BlockPool(blocks, blocks), [FullAttentionSpec(1)], 16, True, state)
        limits, capacity = Limits(1000, 8192, blocks * 16), settings.capacity(Capacity(256, 512))
        self.now = self._free_at = 0.0
        served = SchedulerConfig(b"", limits, capacity, drafter)._replace(**served or {})
        self.scheduler = build_scheduler(settings, served, tables, lambda: self.now)
        self.engine = Engine(self.scheduler, self)
        self.random, self.noise, self.slowness = random.Random(0), noise, 1.0
        self.acceptance = lambda request: 0.0  # the chance of each draft token
        self.fates, self.plans, self.seconds = [], [], {}
        if self.scheduler.policy.needs_costs:
            CostCalibrator(self.engine).calibrate()
            self.plans.clear()

    def forward(self, plan):
        seconds = self.time_of(plan, self.scheduler.table.computed[plan.slots])
        seconds *= self.slowness * self.random.lognormvariate(0, self.noise)
        self._free_at = max(self._free_at, self.now) + seconds
        self.plans.append(plan)
        self.seconds[plan.number] = seconds

    def time_of(self, plan, ends):
        drafts = plan.drafts.most.sum() if plan.drafts else 0
        arithmetic = (
            1.3e-3 * plan.counts.sum()
            + 1.7e-3 * drafts
            + 4e-4 * len(plan)
            + 8e-7 * plan.counts @ ends
        )
        return math.hypot(0.014, arithmetic) + 3e-6 * ends.sum()

    def sample(self, plan, masks):
        spans = (np.zeros(len(span.targets)) for span in plan.prompt_spans)
        scores = (Logprobs(zeros, zeros, *np.zeros((2, len(zeros), 0))) for zeros in spans)
        result = ModelRunnerOutput(np.zeros(len(plan), np.int32), prompt_logprobs=tuple(scores))
        if plan.drafts:
            drafted = plan.drafts.most
            accepted = np.array(
                [self._accept(*pair) for pair in zip(plan.slots, drafted, strict=True)]
            )
            outcomes = AcceptanceCounts(drafted, accepted, np.zeros_like(drafted))
            result = ModelRunnerOutput(
                np.zeros(len(plan) + accepted.sum(), np.int32), acceptance=outcomes
            )

        return self.once_free(result)

    def once_free(self, result):
        """A function that waits for the steps so far, and gives the result."""

        def wait(end=self._free_at):
            self.now = max(self.now, end)
            return result

        return wait

    def _accept(self, slot, drafted):
        chance = self.acceptance(self.scheduler.table.sequences[slot].request)
        return next((i for i in range(drafted) if self.random.random() >= chance), drafted)

    def run(self, until=math.inf):
        while self.engine.busy and self.now < until:
            for token in self.engine.step() or ():
                self.fates[token.request_id].times.append(self.now)
        self.now = max(self.now, until) if until < math.inf else self.now

    def add(self, prompt, output=64, bounds=UNBOUNDED, at=None):
        """`prompt` is its tokens, or the length of a new one."""
        return self.call([prompt], SamplingParams(max_tokens=output), at, bounds=bounds)[0]

    def call(self, prompts, params, at=None, n=1, **fields):
        """One API call, with `n` choices of each prompt. Returns their fates."""
        self.run(at := self.now if at is None else at)
        first = len(self.fates)
        for prompt in prompts:
            tokens = np.int32(prompt)
            if isinstance(prompt, int):
                tokens = np.int32(
                    np.random.default_rng(len(self.fates)).integers(1000, size=prompt)
                )
            for _ in range(n):
                self.fates.append(Fate(Request(len(self.fates), tokens, params, **fields), at))
        fates = self.fates[first:]
        try:
            self.engine.add_all([fate.request for fate in fates], [None] * len(fates), at)
        except Unavailable as refusal:
            for fate in fates:
                fate.refusal = refusal
        return fates

    def usual_bounds(self, prompt):
        """3 times its unloaded TTFT, and 5 times its TPOT."""
        fate = self.add(prompt)
        self.run()
        return LatencySLO(3 * fate.ttft, 5 * fate.tpot)

    def mixed(self, rate, seconds, seed=0):
        """Short chats, with a long prompt for every four. Returns the fates of each class."""
        bounds = {length: self.usual_bounds(length) for length in (64, 1000)}
        rng, at, fates = random.Random(seed), self.now, {64: [], 1000: []}
        for _ in range(round(rate * seconds)):
            at += rng.expovariate(rate)
            length = 1000 if rng.random() < 0.2 else 64
            fates[length].append(self.add(length, bounds=bounds[length], at=at))
        self.run()
        return fates[64], fates[1000]
