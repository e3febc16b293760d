"""Closes a model's reasoning once its budget of tokens is spent."""

import codecs
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_engine.decoding.structured_output import Matcher
from llm_proto.grammar import ThinkingBudget

_LONGEST_CHARACTER = 4  # bytes


class _Progress(NamedTuple):
    tail: bytes = b""  # of the output: all before the start marker, and then enough for the end
    spent: int | None = None  # tokens of reasoning; None before it has begun
    is_over: bool = False


class ThinkingMatcher:
    """Allows what `inner` does, or anything, until only the end marker may come.

    It reads the output's bytes, so it finds a marker however the model has spelled it in tokens.
    """

    def __init__(
        self,
        budget: ThinkingBudget,
        tokens: list[bytes],
        ids: dict[bytes, int],
        inner: Matcher | None,
    ) -> None:
        self._budget, self._tokens, self._ids, self._inner = budget.tokens, tokens, ids, inner
        self._start, self._end = budget.start.encode(), budget.end.encode()
        self._history = [_Progress(spent=None if self._start else 0)]

    def accept_token(self, token_id: int) -> bool:
        if self._inner is not None and not self._inner.accept_token(token_id):
            return False
        self._history.append(self._after(self._history[-1], self._tokens[token_id]))
        return True

    def rollback(self, count: int) -> None:
        del self._history[-count:]
        if self._inner is not None:
            self._inner.rollback(count)

    def fill_next_token_bitmask(self, bitmask: NDArray[np.int32], index: int) -> bool:
        if self._inner is None:
            bitmask[index] = -1
        else:
            self._inner.fill_next_token_bitmask(bitmask, index)
        tail, spent, is_over = self._history[-1]
        if is_over or spent is None or spent < self._budget:
            return True
        # It waits for the rest of a character, unless that never comes.
        if spent < self._budget + _LONGEST_CHARACTER - 1 and _ends_within_a_character(tail):
            return True
        word, bit = divmod(self._closing_token(tail), 32)
        words = bitmask[index].view(np.uint32)
        if words[word] >> bit & 1:  # a grammar that is still within a character may forbid it
            words[:] = 0
            words[word] = 1 << bit
        return True

    def _after(self, progress: _Progress, text: bytes) -> _Progress:
        tail, spent, is_over = progress
        if is_over:
            return progress
        tail += text
        if spent is None:
            if not (tail := tail.lstrip()).startswith(self._start):
                return _Progress(tail, None, not self._start.startswith(tail))
            tail, spent = tail.removeprefix(self._start), -1
        return _Progress(tail[-len(self._end) - _LONGEST_CHARACTER :], spent + 1, self._end in tail)

    def _closing_token(self, tail: bytes) -> int:
        """The longest token that goes on with the end marker."""
        written = max(n for n in range(len(self._end)) if tail.endswith(self._end[:n]))
        rest = self._end[0 if self._end in self._ids else written :]
        return next(self._ids[rest[:n]] for n in range(len(rest), 0, -1) if rest[:n] in self._ids)


def _ends_within_a_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(text[-_LONGEST_CHARACTER:])
    return bool(decoder.getstate()[0])
