"""How the loop reaches its devices without waiting for them."""

from collections.abc import Callable
from typing import Protocol

from llm_engine.scheduling.plan import Masks, Plan, Result


class Executor(Protocol):
    """Submissions return at once and run in order. A plan's `sample` follows its `forward`."""

    def forward(self, plan: Plan) -> None: ...

    def sample(self, plan: Plan, masks: Masks | None) -> Callable[[], Result]:
        """Returns a function that waits for the step's result."""
