"""The runner of a pipeline stage before the last, which passes hidden states on."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.execution.runner import Runner
from llm_engine.scheduling.plan import Drafted, Masks, Plan, Result


class Stage(Runner):
    """It samples nothing, and so learns from each plan what has become of the sequences."""

    def forward(self, plan: Plan) -> Callable[[], Drafted] | None:
        assert plan.progress is not None
        backend, state, progress = self.backend, self.state, plan.progress
        backend.activate()
        backend.write(state.computed, progress.computed, plan.slots)
        backend.write(state.lengths, progress.lengths, plan.slots)
        backend.write(state.drafted, np.zeros_like(progress.lengths), plan.slots)
        if len(progress.slots):
            places = progress.slots * state.tokens.shape[1] + progress.positions
            backend.write(state.tokens.view(-1), progress.token_ids, places)
        return super().forward(plan)

    def sample(self, plan: Plan, masks: Masks | None) -> Callable[[], Result]:
        """The result has no tokens, and only shows that this stage is done with the step."""
        wait = self.backend.download([self.state.lengths[:1]])
        return lambda: Result(wait()[0][:0])

    def _warm_up_results(self, sequences: int) -> None:
        self.backend.synchronize()

    def _forward(self, batch: Batch) -> tuple[Tensor, ...]:
        self.backend.prepare(batch, self.state)
        self.model.forward(batch)
        return ()
