"""How the loop reaches its devices without waiting for them."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from llm_engine.scheduling.output import (
    DraftTokenIds,
    GrammarBitmask,
    ModelRunnerOutput,
    SchedulerOutput,
)


class Executor(Protocol):
    """Runs the scheduler's plans, on one device or on several ranks.

    Submissions return at once and run in order. A plan's `sample` follows its `forward`.
    """

    block_bytes: int
    stages: int  # the steps that it can run at once

    def forward(self, plan: SchedulerOutput) -> Callable[[], DraftTokenIds] | None:
        """Start the forward pass. If drafts are masked, return a function that waits for them."""

    def sample(
        self, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        """Start the sampling, and return a function that waits for the step's result."""

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Copy KV blocks out, from any thread and beside the steps. Return which are finite."""

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None: ...

    def explain_stall(self) -> str:
        """A space and a sentence on what holds a step up, if that is known. Any thread may ask."""

    def close(self, failure: str | None) -> None: ...
