"""The step-cost model: how long a step will take, learnt from those that have run."""

import operator
from collections import deque
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# A step is bound by memory when small and by arithmetic when large, so the price of a token may
# rise at each of these counts.
_KNOTS = (4, 8, 16, 64, 256)
_FEATURES = 7 + len(_KNOTS)
_SIZES = 16  # classes of steps, by the power of two of their tokens
_MEMORY = 0.995  # what a step leaves of the weight of the earlier ones of its class
_PACE_RATE = 0.2
_OUTLIER = 3.0  # a step counts as at most this many times longer or shorter than predicted
_YOUNG = 32  # so many first steps are taken as they are, and each is fitted at once
_REFIT = 32
_USUAL = 256  # tokens of context
_WINDOW = 1024  # steps over which the error is reported


class StepWork(NamedTuple):
    """The amounts that a step computes, which are the features of the step-cost model."""

    tokens: int = 0
    rows: int = 0  # of logits: one for each sequence, draft token and scored prompt token
    keys: int = 0  # their contexts' lengths, together
    pairs: float = 0  # of a new token and one that it attends to
    passes: int = 0  # of a drafter's network
    fed: int = 0  # tokens that those take

    @classmethod
    def of(cls, counts: NDArray[np.int64], ends: NDArray[np.int64]) -> Self:
        """The work of sequences that reach `ends` by `counts` tokens each."""
        pairs = float(counts @ (ends - counts / 2))
        return cls(int(counts.sum()), len(counts), int(ends.sum()), pairs)

    def plus(self, start: int, count: int, scored: bool = False) -> "StepWork":
        """This work with one more sequence, which computes `count` tokens from position `start`."""
        pairs = self.pairs + count * (start + count / 2)
        rows, keys = self.rows + 1 + scored * count, self.keys + start + count
        return StepWork(self.tokens + count, rows, keys, pairs, self.passes, self.fed)

    def drafting(self, tokens: int, context: int, passes: int = 0, fed: int = 0) -> "StepWork":
        """This work with draft tokens. Each is like one more stream whose keys were just read."""
        return StepWork(
            *map(operator.add, self, (tokens, tokens, 0, tokens * context, passes, fed))
        )


_PASSES = 1 + StepWork._fields.index("passes")  # among the features


class StepCostModel:
    """Predicts a step's time from its `StepWork`, and learns from the steps that have run.

    It is a linear fit for the least relative error, times the machine's pace in the last few steps.

    No weight is negative, so more work never costs less. Old steps are forgotten class by class, so
    that an hour of decoding does not erase what is known of prefill.
    """

    def __init__(self) -> None:
        self.error = 0.0  # the median relative error of recent predictions
        self.tail = 1.0  # the 99th percentile of their actual over predicted time
        self._weights = [0.0] * _FEATURES
        self._pace = 1.0
        self._moments = np.zeros((_SIZES, _FEATURES + 1, _FEATURES + 1))
        self._ratios: deque[float] = deque(maxlen=_WINDOW)
        self._steps = 0

    def predict(self, work: StepWork) -> float:
        """The seconds that such a step will take; 0 before any step has run."""
        return self._pace * self._fitted(work)

    def prices(self) -> tuple[float, float, float]:
        """The seconds of any step, of one more stream, and of a prompt token, at usual lengths."""
        one, many = (self.predict(StepWork(n, n, n * _USUAL, n * _USUAL)) for n in (1, 17))
        row, chunk = (many - one) / 16, self.predict(StepWork().plus(_USUAL, 256))
        return one - row, row, chunk / 256

    def most_tokens(
        self, work: StepWork, start: int, most: int, seconds: float, scored: bool = False
    ) -> int:
        """The longest chunk from position `start` that can join `work` within `seconds`."""
        least = most if self.predict(work.plus(start, most, scored)) <= seconds else 0
        while least < most:
            count = (least + most + 1) // 2
            fits = self.predict(work.plus(start, count, scored)) <= seconds
            least, most = (count, most) if fits else (least, count - 1)
        return least

    def observe(self, work: StepWork, predicted: float, seconds: float) -> None:
        """Learn that a step took `seconds`. `predicted` is what was said of it before it ran."""
        seconds, fitted = max(seconds, 1e-6), self._fitted(work)
        moments = self._moments[min(work.tokens.bit_length(), _SIZES - 1)]
        is_new = self._steps < _YOUNG or not (moments[-1, -1] and predicted and fitted)
        # Until a drafter's first pass is fitted, passes seem to be free.
        is_new = is_new or bool(work.passes and not moments[_PASSES, _PASSES])
        self._steps += 1
        if not is_new:
            self._ratios.append(seconds / predicted)
            usual = self._pace * fitted
            seconds = min(max(seconds, usual / _OUTLIER), usual * _OUTLIER)
            self._pace *= (seconds / usual) ** _PACE_RATE
        row = np.array([*_features(work), seconds]) / seconds
        moments *= _MEMORY
        moments += row[:, None] * row
        if is_new or self._steps % _REFIT == 0:
            self._refit()

    def _fitted(self, work: StepWork) -> float:
        return float(sum(map(operator.mul, self._weights, _features(work))))

    def _refit(self) -> None:
        moments = self._moments.sum(axis=0)
        scale = np.sqrt(moments.diagonal()[:-1])
        used, weights = np.flatnonzero(scale), np.zeros(_FEATURES)
        while True:
            gram = moments[np.ix_(used, used)] / np.outer(scale[used], scale[used])
            # The ridge shares a cost out among features that have so far moved together.
            found = np.linalg.solve(
                gram + 1e-4 * np.eye(len(used)), moments[used, -1] / scale[used]
            )
            if found.min() >= 0:
                break
            used = np.delete(used, found.argmin())
        weights[used] = found / scale[used]
        self._weights = weights.tolist()
        if self._ratios:
            ratios = np.sort(self._ratios)
            self.error = float(np.sort(np.abs(1 / ratios - 1))[len(ratios) // 2])
            self.tail = float(ratios[len(ratios) * 99 // 100])


def _features(work: StepWork) -> tuple[float, ...]:
    return 1.0, *work, *[max(work.tokens - knot, 0) for knot in _KNOTS]
