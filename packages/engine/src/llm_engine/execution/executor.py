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
    """Submissions return at once and run in order. A plan's `sample` follows its `forward`."""

    block_bytes: int
    stages: int  # the steps that it can run at once

    def forward(self, plan: SchedulerOutput) -> Callable[[], DraftTokenIds] | None:
        """If the plan's drafts are masked, returns a function that waits for them."""

    def sample(
        self, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        """Returns a function that waits for the step's result."""

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """From any thread, beside the steps. Returns which of them are finite."""

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None: ...

    def explain_stall(self) -> str:
        """From any thread: a space and a sentence on what holds a step up, if it knows."""

    def close(self, failure: str | None) -> None: ...
