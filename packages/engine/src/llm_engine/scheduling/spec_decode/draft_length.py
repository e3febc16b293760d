"""Chooses the draft lengths that give the most tokens a second."""

import math
from dataclasses import dataclass
from functools import partial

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

    A network's drafts have the grade 0. If the drafter has other grades too, the network drafts for
    the sequences that get no draft of those.
    """

    longest: int  # the most tokens in a draft
    priors: tuple[float, ...] = (0.6,)  # the acceptance to expect of each grade
    has_passes: bool = False  # each token of a draft of grade 0 takes a pass through a network
    shares_kv: bool = False  # each pass reads the target's KV
    steadiness: float = 1  # more, if the acceptance of grade 0 differs little between requests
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
        self.acceptance = AcceptanceEstimator(slots, info.priors, info.steadiness)
        self._info = info
        self._cost = cost
        self._lengths = np.arange(info.longest + 1)
        self._active = self._active_passes = 1.0  # the share of streams that get a draft, or passes
        self._more_tokens = self._more_time = 0.0  # lately, over those of plain steps
        self._explorations = float(_EXPLORATIONS)
        self._has_timed_passes = False
        self._steps = self._probed_at = 0

    def choose(self, streams: Indices, context: int, work: StepWork, seconds: float) -> Indices:
        """Draft lengths, [streams, grades], for a step that has `work` and may take `seconds`."""
        info, shape = self._info, (len(streams), len(self._info.priors))
        if not info.adaptive:
            return np.full(shape, info.longest)
        rates, frequencies = self.acceptance.rates(streams), self.acceptance.grade_frequencies
        prices = partial(self._prices, len(streams), context, work, seconds)
        widths, to_beat = np.zeros(shape, np.int64), np.zeros((len(streams), 1))
        if first := int(info.has_passes):  # of the grades that take none
            own = rates[:, :1]
            widths[:, :1], to_beat = self._best(own, prices(own.max(), has_passes=True))
        if has_lookups := first < len(info.priors):
            own = rates[:, first:]
            lengths, profits = self._best(own, prices(own.max(), has_passes=False))
            widths[:, first:] = lengths * (profits >= to_beat)
        shares = (widths > 0).mean(axis=0) * frequencies
        self._active += 0.25 * (shares.sum() - self._active)
        self._active_passes += 0.25 * (shares[0] - self._active_passes)
        is_due = len(streams) > _EXPLORE_STREAMS and self._steps >= self._probed_at + _PROBE_EVERY
        if is_due and not widths.any() and not info.lags and seconds == math.inf:
            self._probed_at = self._steps
            stream = self._steps // _PROBE_EVERY % len(streams)
            grade = first + np.argmax(info.priors[first:]) if has_lookups else 0
            widths[stream, grade] = min(_PROBE, info.longest)
        return widths

    def work(self, plain: StepWork, context: int, drafts: int, passes: int, fed: int) -> StepWork:
        """The `plain` step's work with so many draft tokens, `fed` of them from `passes`."""
        work = plain.drafting(drafts, context, passes, fed)
        if self._info.shares_kv:
            return work._replace(keys=work.keys + fed * context, pairs=work.pairs + fed * context)
        return work

    def tick(self) -> None:
        """Age the recent statistics. Call it once for each step."""
        self._steps += 1
        self._more_tokens *= 1 - _RATE
        self._more_time *= 1 - _RATE
        self._explorations = min(self._explorations + 1 / _EXPLORE_EVERY, _EXPLORATIONS)

    def observe(self, plain: StepWork, work: StepWork, accepted: int) -> None:
        """Learn from a step that had drafts."""
        self._explorations = max(self._explorations - 1, 0)
        self._has_timed_passes |= work.passes > 0
        # If nothing was wasted, the next probe need not wait.
        if accepted == work.rows - plain.rows:
            self._probed_at = self._steps - _PROBE_EVERY
        if plain.tokens == plain.rows and (seconds := self._cost.predict(plain)):
            self._more_tokens += _RATE * accepted / plain.rows
            self._more_time += _RATE * (self._cost.predict(work) / seconds - 1)

    def _best(
        self, rates: NDArray[np.float64], prices: NDArray[np.float64]
    ) -> tuple[Indices, NDArray[np.float64]]:
        """The best length for each stream and grade, and the tokens that it gains over no draft."""
        gains = (rates[..., None] ** self._lengths[: len(prices)]).cumsum(axis=2)
        if self._info.pads:
            frequencies = self.acceptance.grade_frequencies
            gains = np.broadcast_to((frequencies @ gains)[:, None], gains.shape)
            rates = (rates @ frequencies)[:, None]
        risks = 1 + _RISK * (1 - 1 / len(rates)) * np.maximum(_SAFE_RATE - rates[..., None], 0)
        profits = gains - risks * prices - 1
        return profits.argmax(axis=2), profits.max(axis=2)

    def _prices(
        self,
        streams: int,
        context: int,
        work: StepWork,
        seconds: float,
        best: float,
        *,
        has_passes: bool,
    ) -> NDArray[np.float64]:
        """The cost in tokens of one stream's draft of each length, as far as any could pay."""
        alone = self._cost.predict(StepWork(streams, streams, streams * context, streams * context))
        base = self._cost.predict(work)
        if not alone:
            return np.zeros(1)
        active = self._active_passes if has_passes else self._active
        together = streams if self._info.pads else 1 + (streams - 1) * active
        speed_up = max((1 + self._more_tokens) / (1 + self._more_time), 1)
        per_second = _MARGIN * speed_up * streams / alone / together
        if is_exploring := self._explorations >= 1 and work.tokens <= _EXPLORE_STREAMS:
            per_second *= _DISCOUNT
        prices, longest = [0.0], self._info.longest
        if has_passes and (is_exploring or not self._has_timed_passes):
            longest = min(longest, _PROBE)  # a pass may take half as long as a step
        for length in range(1, longest + 1):
            drafts = math.ceil(length * together)
            passes, fed = (length, drafts) if has_passes else (0, 0)
            time = self._cost.predict(self.work(work, context, drafts, passes, fed))
            if time > seconds or (price := (time - base) * per_second) - prices[-1] >= best**length:
                break
            prices.append(price)
        return np.array(prices)
