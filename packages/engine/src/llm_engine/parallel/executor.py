"""The executor of several ranks, on rank 0: every rank carries out each plan."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from llm_engine.execution.model_runner import ModelRunner
from llm_engine.models.base import Model
from llm_engine.models.lora import AdapterWeights
from llm_engine.parallel.control.driver import DriverControl
from llm_engine.parallel.control.messages import ExecuteModel, SampleTokens
from llm_engine.scheduling.output import (
    DraftTokenIds,
    GrammarBitmask,
    ModelRunnerOutput,
    SchedulerOutput,
)
from llm_proto.adapters import Adapter
from llm_proto.errors import InvalidRequest


class DistributedExecutor:
    """A block's bytes are those of each rank's part of it, in rank order."""

    def __init__(
        self, control: DriverControl, runner: ModelRunner, whole: Model, block_bytes: Sequence[int]
    ) -> None:
        """`whole` is the model's outline."""
        self.control, self.runner, self.whole = control, runner, whole
        self.stages = control.layout.pipeline
        self.block_bytes = sum(block_bytes)
        self._edges = np.cumsum(block_bytes[:-1])
        self._adapters = itertools.count()
        self._dropped: deque[int] = deque()  # adapters that this rank has let go of
        weakref.finalize(self, control.end)

    def forward(self, plan: SchedulerOutput) -> Callable[[], DraftTokenIds] | None:
        with self._together():
            self.control.steps_begun += 1
            dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
            self.control.broadcast(ExecuteModel(plan, dropped))
            return self.runner.forward(plan)

    def sample(
        self, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        control = self.control
        with self._together():
            control.broadcast(SampleTokens(masks))
            own = self.runner.sample(plan, masks)

        def result() -> ModelRunnerOutput:
            with self._together():
                found = own()
                control.steps_finished += 1
                if control.layout.reporter:
                    control.wait_for(lambda: control.results)
                    found = control.results.popleft()
            return found

        return result

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        own, *others = self._parts(into)
        wait = self.control.ask(
            "read", dict.fromkeys(self.control.others, (self._collected, blocks))
        )
        finite = self.runner.read_blocks(blocks, data := np.empty(own.shape, np.uint8))
        own[:] = data
        for part, (data, is_finite) in zip(others, wait(), strict=True):
            part[:], finite = data, finite & is_finite
        return finite

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None:
        parts, after = self._parts(data), self._collected
        wait = self.control.ask(
            "write", {r: (after, blocks, parts[r]) for r in self.control.others}
        )
        self.runner.write_blocks(blocks, np.ascontiguousarray(parts[0]))
        wait()

    def share_adapter(self, adapter: Adapter, weights: AdapterWeights) -> None:
        """The others read their parts of it, and keep them for as long as this rank keeps its."""
        weakref.finalize(weights, self._dropped.append, number := next(self._adapters))
        wait = self.control.ask("adapter", dict.fromkeys(self.control.others, (number, adapter)))
        for rank, refusal in zip(self.control.others, wait(), strict=True):
            if refusal is not None:
                raise InvalidRequest(f"{refusal[0]} (That is on rank {rank}.)", *refusal[1:])

    def explain_stall(self) -> str:
        name = self.control.laggard()
        return f" {name} holds the others up." if name else ""

    def close(self, failure: str | None) -> None:
        self.control.end(failure)

    @property
    def _collected(self) -> int:
        """The scheduler takes these steps to be done, but another rank may still be at them."""
        return self.control.steps_finished

    def _parts(self, data: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        return np.split(data.reshape(-1, self.block_bytes), self._edges, axis=1)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """Nothing that was computed after a failure gets out."""
        self.control.check()
        try:
            yield
        except Exception as error:
            self.control.blame(error)
        self.control.check()
