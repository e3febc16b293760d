"""Chooses the draft lengths that give the most tokens a second."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llm_engine.scheduling.cost import StepCostModel, StepWork
from llm_engine.scheduling.slots import Indices
from llm_engine.scheduling.spec_decode.acceptance import AcceptanceEstimator

_MARGIN = 1.2  # on a draft's price, for the host's share and the errors of both estimates
# More on a draft that may well fail, among other streams: they all wait for it, and a batch lasts
# as long as its unluckiest stream.
_RISK, _SAFE_RATE = 8.0, 0.6
_RATE = 0.05
# Plain steps say little about what a draft costs, so a few small steps get theirs at a discount.
_EXPLORATIONS, _EXPLORE_EVERY, _EXPLORE_STREAMS, _DISCOUNT = 8, 512, 4, 0.3
# In a large batch that gets none, one stream now and then shows whether drafts would be accepted.
_PROBE, _PROBE_EVERY = 2, 32


@dataclass(frozen=True)
class DrafterInfo:
    """What the scheduler knows of a drafter.

    A grade is a drafter's class of confidence in one draft, such as the length of an n-gram match.
    Only the device learns it, so the scheduler gives a length for every grade.
    """

    longest: int  # the most tokens in a draft
    priors: tuple[float, ...] = (0.6,)  # the acceptance to expect of each grade
    has_passes: bool = False  # each token of a draft takes a pass through a network
    lags: bool = False  # it has KV that is brought up to date only when it is to draft
    context: int = 2**62  # the longest sequence that it can draft for
    adaptive: bool = True
    entries: int = 0  # that a batch holds: sequences and draft tokens together
    pads: bool = True  # a step costs as much as if every draft were as long as it may be


class DraftLengthPolicy:
    """Chooses draft lengths by weighing each token's chance of acceptance against its time.

    A draft token is worth that chance, and costs the tokens that its time would otherwise give.

    Each request is priced as if the others drafted as much as it does. So all of them do not rush
    together at the same idle arithmetic, and the choice falls to zero when there is none.
    """

    def __init__(self, info: DrafterInfo, cost: StepCostModel, slots: int) -> None:
        self.acceptance = AcceptanceEstimator(slots, info.priors)
        self._info = info
        self._cost = cost
        self._lengths = np.arange(info.longest + 1)
        self._active = 1.0  # the share of streams that get a draft
        self._more_tokens = self._more_time = 0.0  # lately, over those of plain steps
        self._explorations = float(_EXPLORATIONS)
        self._steps = self._probed_at = 0

    def choose(self, streams: Indices, context: int, work: StepWork, seconds: float) -> Indices:
        """Draft lengths, [streams, grades], for a step that has `work` and may take `seconds`."""
        info, shape = self._info, (len(streams), len(self._info.priors))
        if not info.adaptive:
            return np.full(shape, info.longest)
        rates = self.acceptance.rates(streams)
        prices = self._prices(len(streams), context, work, seconds, rates.max())
        gains = (rates[..., None] ** self._lengths[: len(prices)]).cumsum(axis=2)
        if info.pads:
            gains = np.broadcast_to(
                (self.acceptance.grade_frequencies @ gains)[:, None], gains.shape
            )
            rates = (rates @ self.acceptance.grade_frequencies)[:, None]
        risks = 1 + _RISK * (1 - 1 / len(streams)) * np.maximum(_SAFE_RATE - rates[..., None], 0)
        widths: Indices = (gains - risks * prices).argmax(axis=2)
        active = float(((widths > 0) @ self.acceptance.grade_frequencies).mean())
        self._active += 0.25 * (active - self._active)
        is_due = len(streams) > _EXPLORE_STREAMS and self._steps >= self._probed_at + _PROBE_EVERY
        if is_due and not widths.any() and not info.lags and seconds == math.inf:
            self._probed_at = self._steps
            stream = self._steps // _PROBE_EVERY % len(streams)
            widths[stream, np.argmax(info.priors)] = min(_PROBE, info.longest)
        return widths

    def work(self, plain: StepWork, context: int, drafts: int, longest: int) -> StepWork:
        """The `plain` step's work with so many draft tokens, in drafts of up to `longest`."""
        passes, fed = (longest, drafts) if self._info.has_passes else (0, 0)
        return plain.drafting(drafts, context, passes, fed)

    def tick(self) -> None:
        """Age the recent statistics. Call it once for each step."""
        self._steps += 1
        self._more_tokens *= 1 - _RATE
        self._more_time *= 1 - _RATE
        self._explorations = min(self._explorations + 1 / _EXPLORE_EVERY, _EXPLORATIONS)

    def observe(self, plain: StepWork, work: StepWork, accepted: int) -> None:
        """Learn from a step that had drafts."""
        self._explorations = max(self._explorations - 1, 0)
        # If nothing was wasted, the next probe need not wait.
        if accepted == work.rows - plain.rows:
            self._probed_at = self._steps - _PROBE_EVERY
        if plain.tokens == plain.rows and (seconds := self._cost.predict(plain)):
            self._more_tokens += _RATE * accepted / plain.rows
            self._more_time += _RATE * (self._cost.predict(work) / seconds - 1)

    def _prices(
        self, streams: int, context: int, work: StepWork, seconds: float, best: float
    ) -> NDArray[np.float64]:
        """The cost in tokens of one stream's draft of each length, as far as any could pay."""
        alone = self._cost.predict(StepWork(streams, streams, streams * context, streams * context))
        base = self._cost.predict(work)
        if not alone:
            return np.zeros(1)
        together = streams if self._info.pads else 1 + (streams - 1) * self._active
        speed_up = max((1 + self._more_tokens) / (1 + self._more_time), 1)
        per_second = _MARGIN * speed_up * streams / alone / together
        if self._explorations >= 1 and work.tokens <= _EXPLORE_STREAMS:
            per_second *= _DISCOUNT
        prices = [0.0]
        for length in range(1, self._info.longest + 1):
            time = self._cost.predict(
                self.work(work, context, math.ceil(length * together), length)
            )
            if time > seconds or (price := (time - base) * per_second) - prices[-1] >= best**length:
                break
            prices.append(price)
        return np.array(prices)
