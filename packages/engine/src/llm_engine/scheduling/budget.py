"""A step's token budget."""

import math

from llm_engine.scheduling.sequence import Sequence


class TokenBudget:
    """What is left of a step for prompts and then drafts, once each stream has its token."""

    seconds = math.inf  # that the whole step may take

    def __init__(self, tokens: int, whole_prompts: bool = False) -> None:
        self.tokens, self.whole_prompts = tokens, whole_prompts  # if set, no prompt is chunked

    @property
    def spare_seconds(self) -> float:
        """The time that the step may take with work that nobody waits for, such as drafts."""
        return self.seconds

    def admits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start now."""
        return not self.whole_prompts or len(sequence.tokens) <= self.tokens

    def take(self, sequence: Sequence, start: int, wanted: int) -> int:
        """Grant at least one of the `wanted` tokens from position `start`, and return how many."""
        count = min(wanted, self.tokens)
        self.tokens -= count
        return count

    def hurry(self) -> None:
        """Ask that the step end soon, since what it has so far should not wait for more."""
