"""Works out which tokens each constrained request may take next, while the forward pass runs."""

import time
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llm_engine.scheduling.plan import Drafted, Masks, Plan
from llm_engine.scheduling.slots import SlotTable
from llm_proto.request import Request, Tokens

# The CPU time that a request's masks may take: this much at first, and this much more a token.
_FIRST_SECONDS, _TOKEN_SECONDS = 2.0, 0.005


class Matcher(Protocol):
    """Follows one output through a grammar."""

    def accept_token(self, token_id: int) -> bool: ...

    def rollback(self, count: int) -> None: ...

    def fill_next_token_bitmask(self, bitmask: NDArray[np.int32], index: int) -> bool: ...


class Guide:
    """It works from the output so far, so it needs no notice of preemption or handoff."""

    def __init__(self, request: Request, matcher: Matcher | None, words: int) -> None:
        self.request = request
        self._matcher = matcher
        self._accepted = 0
        self._seconds_left = self._ahead_left = _FIRST_SECONDS
        self._allowed = None
        if ids := request.params.allowed_token_ids:
            self._allowed = _bits(ids, words)

    def fill(self, masks: NDArray[np.int32], row: int, output: Tokens) -> None:
        """A row with no bit set ends the request with an error."""
        request, mask = self.request, masks[row]
        if self._matcher is not None and not self._follow(self._matcher, masks, row, output):
            mask[:] = 0
        if self._allowed is not None:
            mask &= self._allowed
        if banned := [word[-1] for word in request.bad_words if _ends_with(output, word[:-1])]:
            mask &= ~_bits(banned, len(mask))
        if len(output) < request.params.min_tokens:
            going_on = mask & ~_bits(request.stop_token_ids, len(mask))
            if going_on.any():  # otherwise the constraint wins
                mask[:] = going_on

    def look_ahead(self, masks: NDArray[np.int32], row: int, output: Tokens, draft: Tokens) -> bool:
        """Fill the rows after `row`, as far as the draft is allowed. Then forget the draft.

        This has a time budget of its own, so that a rejected draft cannot fail a request. Returns
        False once that is spent.
        """
        accepted, seconds, start = self._accepted, self._seconds_left, time.thread_time()
        whole, stops = np.concatenate([output, draft]), self.request.stop_token_ids
        for depth, token in enumerate(draft.tolist()):
            if token in stops or not masks[row + depth, token // 32] >> token % 32 & 1:
                break
            self.fill(masks, row + depth + 1, whole[: len(output) + depth + 1])
        if self._matcher is not None and self._accepted > accepted:
            self._matcher.rollback(self._accepted - accepted)
        self._accepted, self._seconds_left = accepted, seconds
        self._ahead_left += _TOKEN_SECONDS - (time.thread_time() - start)
        return self._ahead_left > 0

    def _follow(self, matcher: Matcher, masks: NDArray[np.int32], row: int, output: Tokens) -> bool:
        start, new = time.thread_time(), output[self._accepted :].tolist()
        try:
            for token in new:
                if not matcher.accept_token(token):
                    return False
                self._accepted += 1
            matcher.fill_next_token_bitmask(masks, row)
        except RuntimeError:
            return False
        self._seconds_left += _TOKEN_SECONDS * max(len(new), 1) - (time.thread_time() - start)
        return self._seconds_left > 0


class Guides:
    def __init__(self, vocab_size: int) -> None:
        self._words = -(-vocab_size // 32)
        self._guides: dict[int, Guide] = {}

    def __len__(self) -> int:
        return len(self._guides)

    def add(self, request: Request, matcher: Matcher | None) -> None:
        if request.is_guided:
            self._guides[request.id] = Guide(request, matcher, self._words)

    def drop(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._guides.pop(request_id, None)

    def masks(
        self, plan: Plan, table: SlotTable, drafts: Callable[[], Drafted] | None = None
    ) -> Masks | None:
        """Every step before this plan must have been collected."""
        if not self._guides:
            return None
        drafted = drafts() if drafts else Drafted(*np.empty((2, 0), np.int32))
        is_guided = plan.samples & ~table.ended[plan.slots] & table.guided[plan.slots]
        shape = np.count_nonzero(is_guided) + len(drafted.slots), self._words
        entries, allowed = list[int](), np.full(shape, -1, np.int32)
        for entry in np.flatnonzero(is_guided).tolist():
            slot, row = plan.slots[entry], len(entries)
            guide, own = (
                self._guides[int(table.request_ids[slot])],
                (drafted.slots == slot).nonzero()[0],
            )
            output = table.tokens[slot, len(guide.request.prompt) : table.known[slot]]
            guide.fill(allowed, row, output)
            if len(own):
                table.may_draft[slot] = guide.look_ahead(
                    allowed, row, output, drafted.token_ids[own]
                )
            entries += [entry, *(len(plan) + own).tolist()]
        return Masks(np.array(entries, np.int32), allowed[: len(entries)]) if entries else None


def _bits(token_ids: list[int], words: int) -> NDArray[np.int32]:
    bits, ids = np.zeros(words, np.uint32), np.array(token_ids, np.uint32)
    np.bitwise_or.at(bits, ids // 32, np.uint32(1) << ids % 32)
    return bits.view(np.int32)


def _ends_with(output: Tokens, tokens: tuple[int, ...]) -> bool:
    return not tokens or tuple(output[-len(tokens) :].tolist()) == tokens
