"""What a runner makes of its model's hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.decoding.verifier import DraftVerifier
from llm_engine.models.base import Model
from llm_engine.scheduling.output import GrammarBitmask, ModelRunnerOutput, SchedulerOutput


class ForwardOutput(NamedTuple):
    """A forward pass that has been queued."""

    tensors: tuple[Tensor, ...]  # as `StepOutput.project` gave them
    tokens: int  # the most that it has
    entries: int  # likewise


class StepOutput(ABC):
    """Like the runner, it only queues work."""

    def __init__(self, model: Model, verifier: DraftVerifier) -> None:
        self.model, self.verifier, buffers = model, verifier, verifier.buffers
        self.backend, self.state, self.batch = buffers.backend, buffers.state, buffers.batch

    def prepare(self, plan: SchedulerOutput) -> None:  # noqa: B027
        """Before anything else of the step."""

    @abstractmethod
    def project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """The end of the captured step: the tensors that it keeps."""

    @abstractmethod
    def finish(
        self, forward: ForwardOutput, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        """Returns a function that waits for the step's result."""

    @abstractmethod
    def warm_up(self, forward: ForwardOutput, sequences: int) -> None:
        """Launch its kernels, take as much memory as it would for such a step, and wait."""
