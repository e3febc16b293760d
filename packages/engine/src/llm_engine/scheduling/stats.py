"""What a scheduler has done, under the names of a heartbeat's fields."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    steps: int
    running: int
    waiting: int
    free_blocks: int
    total_blocks: int
    preemptions: int
    tokens: int
    step_sizes: list[int]
    cost_error: float
    isolated: bool
    loaded_tokens: int
    saved_tokens: int
    unsaved_tokens: int
    drafts: int
    draft_tokens: int
    accepted_tokens: list[int]  # at each place in a draft
