"""Puts drafts into the target's step, and keeps those that the target itself chooses."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.decoding.drafters.base import DrafterBuffers, DrafterFactory
from llm_engine.scheduling.output import AcceptanceCounts, DraftTokenIds, SchedulerOutput


class DraftVerifier:
    """Runs the drafter around the target's pass, and commits the accepted tokens.

    Only the device knows how long the drafts are, so the loop can go on running ahead.
    """

    def __init__(self, buffers: DrafterBuffers, factory: DrafterFactory | None) -> None:
        self.buffers = buffers
        self._backend, self._state, self._batch = buffers.backend, buffers.state, buffers.batch
        self.drafter = factory.build(buffers) if factory else None

    def warm_up(self) -> None:
        if self.drafter is not None:
            self.drafter.warm_up()
            self._backend.drafting.append(self._batch.first(1, 1), 0, 0, self._state)

    def capture(self) -> None:
        if self.drafter is not None:
            self.drafter.capture()

    def draft(
        self, plan: SchedulerOutput, tokens: int, room: int
    ) -> Callable[[], DraftTokenIds] | None:
        """Queue the drafts, and append them to the batch. See `Executor.forward` for the result.

        The batch has the plan's `tokens`, and `room` for more.
        """
        if self.drafter is None or plan.drafts is None:
            return None
        self.drafter.draft(plan, plan.drafts)
        if not room:
            return None
        batch = self._batch.first(tokens + room, len(plan) + room)
        self._backend.drafting.append(batch, tokens, len(plan), self._state)
        if not plan.drafts.are_masked:
            return None
        wait = self._backend.download(
            [batch.ends[-room:], batch.slots[-room:], batch.token_ids[-room:]]
        )

        def drafted() -> DraftTokenIds:
            ends, slots, token_ids = wait()
            return DraftTokenIds(slots[ends > 0], token_ids[ends > 0])

        return drafted

    def commit(
        self, chosen: Tensor, logits: Tensor, tokens: int, sequences: int, has_drafts: bool
    ) -> Tensor:
        """Append the chosen and accepted tokens to their sequences. Returns as `Backend.commit`."""
        if self.drafter is not None and has_drafts:
            self.drafter.adjust_choices(chosen, logits)
        outcomes = self._backend.commit(chosen, self._batch, sequences, self._state)
        if self.drafter is not None:
            self.drafter.after_step(tokens, len(chosen), sequences)
        return outcomes


def kept_entries(outcomes: AcceptanceCounts) -> NDArray[np.int64]:
    """The batch's entries that count: each sequence's own, and then its accepted drafts'."""
    drafted, accepted, _ = outcomes
    own = np.arange(len(drafted))
    if not accepted.any():
        return own
    counts, firsts = accepted + 1, len(own) + drafted.cumsum() - drafted
    starts = counts.cumsum() - counts
    entries: NDArray[np.int64] = np.arange(counts.sum()) + (firsts - starts - 1).repeat(counts)
    entries[starts] = own
    return entries
