"""What a scheduler has done, under the names of a heartbeat's fields."""

from dataclasses import dataclass, field


@dataclass
class SchedulerStats:
    """A snapshot of the scheduler's counters and gauges."""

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
    # Plugins report the rest.
    loaded_tokens: int = 0
    saved_tokens: int = 0
    unsaved_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: list[int] = field(default_factory=list)  # at each place in a draft
