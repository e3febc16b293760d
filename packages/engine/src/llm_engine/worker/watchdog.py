"""Tells a step that hangs from one that is long and healthy."""

_TIMES_PREDICTED = 10


class Watchdog:
    """Times the engine's present step.

    It adds up its own ticks, and reads no clock: a process that was frozen has not hung.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._turn: int | None = None
        self.seconds = 0.0  # in this turn

    def is_stalled(self, tick: float, turn: int | None, predicted: float | None) -> bool:
        """Count `tick` more seconds, and return whether the step has taken too long.

        `turn` changes as the loop goes round, and is None while it sleeps. `predicted` is None
        before the first step has ended, when a slow device may take any time.
        """
        self.seconds = self.seconds + tick if turn is not None and turn == self._turn else 0.0
        self._turn = turn
        expected = self._timeout if predicted is None else predicted
        return self.seconds > max(self._timeout, _TIMES_PREDICTED * expected)
