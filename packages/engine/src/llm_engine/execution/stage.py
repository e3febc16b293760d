"""The output of a pipeline stage before the last, which passes hidden states on."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.execution.output import ForwardOutput, StepOutput
from llm_engine.scheduling.output import GrammarBitmask, ModelRunnerOutput, SchedulerOutput


class PipelineStageOutput(StepOutput):
    """The output of an early pipeline stage, which samples nothing.

    So it learns from each plan what has become of the sequences.
    """

    def prepare(self, plan: SchedulerOutput) -> None:
        assert plan.progress is not None
        backend, state, progress = self.backend, self.state, plan.progress
        backend.write(state.computed, progress.computed, plan.slots)
        backend.write(state.lengths, progress.lengths, plan.slots)
        backend.write(state.drafted, np.zeros_like(progress.lengths), plan.slots)
        if len(progress.slots):
            places = progress.slots * state.tokens.shape[1] + progress.positions
            backend.write(state.tokens.view(-1), progress.token_ids, places)

    def project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        return ()

    def finish(
        self, forward: ForwardOutput, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        """Wait for the stage. The result has no tokens, and only shows that the step is done."""
        wait = self.backend.download([self.state.lengths[:1]])
        return lambda: ModelRunnerOutput(wait()[0][:0])

    def warm_up(self, forward: ForwardOutput, sequences: int) -> None:
        self.backend.synchronize()
