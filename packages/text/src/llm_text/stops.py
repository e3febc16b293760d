"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Cuts a stream at its first stop string, and holds back only what could start one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._first_chars = {stop[0] for stop in stops}
        self._longest = max(map(len, stops), default=0)
        self.held = ""

    def feed(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text that is now safe to show, and any stop string that ends in `piece`."""
        if not self._stops:
            return piece, None
        text, old = self.held + piece, len(self.held)
        starts = {stop: text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops}
        ends = {stop: start + len(stop) for stop, start in starts.items() if start >= 0}
        if ends and may_stop:
            stop = min(ends, key=ends.__getitem__)  # the first to end; then the first in the list
            self.held = ""
            return text[: ends[stop] if self._include_stop else starts[stop]], stop
        safe = self._safe_length(text)
        self.held = text[safe:]
        return text[:safe], None

    def _safe_length(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._first_chars:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
