"""A request as the scheduler holds it."""

from dataclasses import dataclass, field

from llm_proto.request import Request, Tokens


@dataclass(eq=False)
class Sequence:
    """What outlasts a preemption. What changes with every step is in the `SlotTable`."""

    request: Request
    tokens: Tokens  # prompt and output, as of the last time it had no slot
    max_length: int
    rank: tuple[float, int]  # lower is served first and preempted last
    hashes: list[bytes]  # the root, then one for each full block hashed so far
    arrived: float
    queued: float | None = None  # seconds from then until it first ran
    preemptions: int = 0
    cached_tokens: int = 0
    stored: int = 0  # leading blocks that a KV store has, or has been offered
    may_load: bool = True  # once each time that it queues
    slot: int | None = None
    blocks: list[list[int]] = field(default_factory=list)  # [position // block_size][group]

    def __lt__(self, other: "Sequence") -> bool:
        return self.rank < other.rank

    def loadable(self, block_size: int) -> int:
        """Leading blocks. Its last token is always computed."""
        is_wanted = self.may_load and not self.scores_prompt
        return min(self.stored, (len(self.tokens) - 1) // block_size) if is_wanted else 0

    @property
    def deadline(self) -> float:
        """For its first token."""
        return self.arrived + self.request.bounds.ttft

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        """Prompt logprobs go out with the first token, and need every prompt row computed."""
        return self.request.params.prompt_logprobs is not None and not self.has_output
