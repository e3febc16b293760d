"""What a model runner makes of its model's hidden states."""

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
    """Turns a forward pass into its task's result. Like the model runner, it only queues work."""

    samples = True  # otherwise the device needs no sampling parameters

    def __init__(self, model: Model, verifier: DraftVerifier) -> None:
        self.model, self.verifier, buffers = model, verifier, verifier.buffers
        self.backend, self.state, self.batch = buffers.backend, buffers.state, buffers.batch

    def prepare(self, plan: SchedulerOutput) -> None:  # noqa: B027
        """Called before anything else of the step is queued."""

    @abstractmethod
    def project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        """Compute the tensors that the step keeps. This is the end of the captured pass."""

    @abstractmethod
    def finish(
        self, forward: ForwardOutput, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        """Queue the rest of the step, and return a function that waits for its result."""

    @abstractmethod
    def warm_up(self, forward: ForwardOutput, sequences: int) -> None:
        """Launch the kernels of such a step, take as much memory as it would, and wait."""
