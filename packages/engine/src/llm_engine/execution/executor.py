"""How the loop reaches its runners without waiting for them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from llm_engine.execution.runner import Runner
from llm_engine.scheduling.plan import Plan, Result


class Executor(Protocol):
    """Submissions return at once, and run in the order in which they were made."""

    def forward(self, plan: Plan) -> None: ...

    def sample(self, plan: Plan) -> Callable[[], Result]:
        """Returns a function that waits for the step's result, or raises its error."""


class LocalExecutor:
    """One runner in this process, on a thread that does for any device what a CUDA stream does."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="runner")
        self._forwards: dict[int, Future[None]] = {}

    def forward(self, plan: Plan) -> None:
        self._forwards[plan.number] = self._thread.submit(self.runner.forward, plan)

    def sample(self, plan: Plan) -> Callable[[], Result]:
        forward = self._forwards.pop(plan.number)

        def run() -> Callable[[], Result]:
            forward.result()  # done by now; this raises its error
            return self.runner.sample(plan)

        sampled = self._thread.submit(run)
        return lambda: sampled.result()()
