"""Times the steps, for the step-cost model and for a worker's heartbeat."""

from collections.abc import Callable

from llm_engine.scheduling.cost import StepCostModel
from llm_engine.scheduling.output import SchedulerOutput

_SIZES = 16


class StepMeter:
    """Predicts each step's time, measures it when it is collected, and counts its tokens."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.cost = StepCostModel()
        self.tokens = 0
        self.sizes = [0] * _SIZES  # how many steps had up to 1, 2, 4... tokens; the last, any more
        self._collected_at = 0.0
        self._in_flight: list[SchedulerOutput] = []

    def free_at(self) -> float:
        """The time at which the steps in flight should be done."""
        end = self._collected_at
        for plan in self._in_flight:
            end = max(end, plan.planned_at) + plan.seconds
        return max(end, self.clock())

    def longest_prediction(self) -> float:
        """The longest predicted time of a step in flight, or 0. Any thread may ask."""
        plans = self._in_flight.copy()
        return max((plan.seconds + plan.encoder_seconds for plan in plans), default=0.0)

    def planned(self, plan: SchedulerOutput) -> None:
        plan.planned_at, plan.seconds = self.clock(), self.cost.predict(plan.work)
        self._in_flight.append(plan)

    def collected(self, plan: SchedulerOutput) -> None:
        # It began when it was planned, or when the step before it ended.
        now, began = self.clock(), max(plan.planned_at, self._collected_at)
        if plan.is_typical:
            self.cost.observe(plan.work, plan.seconds, now - began)
        self._collected_at = now
        self._in_flight.remove(plan)
        self.tokens += plan.work.tokens
        self.sizes[min((plan.work.tokens - 1).bit_length(), _SIZES - 1)] += 1
