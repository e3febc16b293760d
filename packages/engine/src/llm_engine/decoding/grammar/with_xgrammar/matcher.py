"""xgrammar's matcher, with two of its holes closed.

It counts a surrogate or an overlong form as one character, which would reach the client as several
replacement characters. And it lets the vocabulary's own stop token pass for empty text, once a
request has brought other stop tokens.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The bytes that may follow those lead bytes which do not take every continuation byte.
_SECOND_BYTES = {0xE0: (0xA0, 0xBF), 0xED: (0x80, 0x9F), 0xF0: (0x90, 0xBF), 0xF4: (0x80, 0x8F)}


def masks_after_lead_bytes(tokens: list[bytes]) -> dict[int, NDArray[np.int32]]:
    """The tokens allowed after each token that ends in such a lead byte, by that token's id."""
    firsts = np.array([token[0] if token else 0 for token in tokens] + [0] * (-len(tokens) % 32))
    masks = {
        lead: np.packbits((firsts >= low) & (firsts <= high), bitorder="little").view(np.int32)
        for lead, (low, high) in _SECOND_BYTES.items()
    }
    return {i: masks[token[-1]] for i, token in enumerate(tokens) if token and token[-1] in masks}


class StrictMatcher:
    """Wraps xgrammar's matcher, and masks what it wrongly allows."""

    def __init__(
        self, inner: Any, masks: dict[int, NDArray[np.int32]], placeholder: int, stops: list[int]
    ) -> None:
        """`placeholder` is the vocabulary's stop token."""
        self._inner = inner
        self._masks = masks
        self._word, self._bit = placeholder // 32, np.uint32(1 << placeholder % 32).view(np.int32)
        self._placeholder_stops = placeholder in stops
        self._tokens: list[int] = []

    def accept_token(self, token_id: int) -> bool:
        if is_accepted := bool(self._inner.accept_token(token_id)):
            self._tokens.append(token_id)
        return is_accepted

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)
        del self._tokens[len(self._tokens) - count :]

    def fill_next_token_bitmask(self, bitmask: NDArray[np.int32], index: int) -> bool:
        self._inner.fill_next_token_bitmask(bitmask, index)
        if not (self._placeholder_stops and self._inner.is_completed()):
            bitmask[index, self._word] &= ~self._bit
        if self._tokens and self._tokens[-1] in self._masks:
            bitmask[index] &= self._masks[self._tokens[-1]]
        return True
