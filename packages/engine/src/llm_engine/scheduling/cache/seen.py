"""Remembers which prefixes have come before, whether or not they are still cached."""

import bisect
from collections.abc import Sequence

_GENERATION = 2**16  # blocks


class SeenPrefixes:
    """The block hashes of recent prompts, in two generations, so that its memory is bounded."""

    def __init__(self) -> None:
        self._newer: set[bytes] = set()
        self._older: set[bytes] = set()

    def add(self, hashes: Sequence[bytes]) -> int:
        """Remember a prompt's blocks, and return how many of them an earlier one had."""
        seen = bisect.bisect_left(
            hashes, True, key=lambda digest: digest not in self._newer and digest not in self._older
        )
        if len(self._newer) >= _GENERATION:
            self._newer, self._older = set(), self._newer
        self._newer.update(hashes)
        return seen
