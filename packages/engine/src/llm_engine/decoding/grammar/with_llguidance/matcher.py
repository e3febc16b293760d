"""llguidance's matcher, with a request's own stop tokens."""

import llguidance
import numpy as np
from numpy.typing import NDArray

from llm_engine.decoding.grammar.with_llguidance.vocabulary import Vocabulary


class GuidanceMatcher:
    """Follows one output through a grammar."""

    def __init__(
        self, inner: llguidance.LLMatcher, vocabulary: Vocabulary, stops: list[int]
    ) -> None:
        self._inner, self._vocabulary, self._stops = inner, vocabulary, stops
        self._stops_with_text = [token for token in stops if vocabulary.tokens[token]]

    def accept_token(self, token_id: int) -> bool:
        if token_id in self._stops:
            return self._inner.is_accepting()
        return self._inner.consume_token(token_id)

    def rollback(self, count: int) -> None:
        if not self._inner.rollback(count):
            raise self._failure()

    def fill_next_token_bitmask(self, bitmask: NDArray[np.int32], index: int) -> bool:
        bits = self._bits()
        self._write(bitmask[index], bits, bool(bits[self._vocabulary.end // 8] & 1))
        return True

    def _bits(self) -> bytes:
        bits = self._inner.compute_bitmask()
        if self._inner.is_error():
            raise self._failure()
        return bits

    def _write(self, mask: NDArray[np.int32], bits: bytes, may_end: bool) -> None:
        mask[:] = np.frombuffer(bits, np.int32, len(mask))
        for token in self._stops if may_end else self._stops_with_text:
            word, bit = divmod(token, 32)
            words = mask.view(np.uint32)
            words[word] = int(words[word]) & ~(1 << bit) | may_end << bit

    def _failure(self) -> RuntimeError:
        """Only the start of llguidance's error, which goes on to quote the output."""
        return RuntimeError(self._inner.get_error().partition(":")[0][:100])
