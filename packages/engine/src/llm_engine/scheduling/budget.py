"""A step's token budget."""

import math

from llm_engine.scheduling.sequence import Sequence


class TokenBudget:
    """What is left of a step for prompts and then drafts, once each stream has its token."""

    seconds = math.inf  # that the whole step may take

    def __init__(self, tokens: int, whole_prompts: bool = False) -> None:
        self.tokens, self.whole_prompts = tokens, whole_prompts

    @property
    def spare_seconds(self) -> float:
        """What the step may take for work that nobody waits for, such as drafts."""
        return self.seconds

    def admits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start now."""
        return not self.whole_prompts or len(sequence.tokens) <= self.tokens

    def take(self, sequence: Sequence, start: int, wanted: int) -> int:
        """Grants at least one of the tokens that it wants, from position `start`."""
        count = min(wanted, self.tokens)
        self.tokens -= count
        return count

    def hurry(self) -> None:
        """What the step has so far should not wait for more."""
