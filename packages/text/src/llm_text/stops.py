"""Finds stop strings in text that arrives in pieces."""

import itertools
from collections.abc import Sequence


class StopMatcher:
    """Cuts a stream at its first stop string, and holds back only what could start one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._first_chars = {stop[0] for stop in stops}
        self._longest = max(map(len, stops), default=0)
        self.held = ""
        self._shown = b""  # for each character that is held, whether it may be shown

    def needs(self, special_token: str) -> bool:
        """Whether a token that is left out of the text is part of a stop string."""
        return any(special_token in stop for stop in self._stops)

    def feed(self, piece: str, may_stop: bool = True, hidden: str = "") -> tuple[str, str | None]:
        """Return the text that is now safe to show, and any stop string that ends in the new text.

        `hidden` follows `piece`. It can match, but is shown only within a stop that is included.
        """
        if not self._stops:
            return piece, None
        text, old = self.held + piece + hidden, len(self.held)
        self.held, self._shown = text, self._shown + b"\1" * len(piece) + bytes(len(hidden))
        starts = {stop: text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops}
        ends = {stop: start + len(stop) for stop, start in starts.items() if start >= 0}
        if ends and may_stop:
            stop = min(ends, key=ends.__getitem__)  # the first to end; then the first in the list
            before = self.release(starts[stop])
            self.held, self._shown = "", b""
            return before + stop * self._include_stop, stop
        return self.release(self._safe_length(text)), None

    def release(self, length: int | None = None) -> str:
        """Give up so many of the characters that are held; by default, all."""
        text = "".join(itertools.compress(self.held[:length], self._shown))
        length = len(self.held) if length is None else length
        self.held, self._shown = self.held[length:], self._shown[length:]
        return text

    def _safe_length(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_chars:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
