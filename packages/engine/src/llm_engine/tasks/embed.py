"""The output of a model that embeds: a sequence's one result is its pooled hidden states."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Download
from llm_engine.decoding.verifier import DraftVerifier
from llm_engine.execution.output import ForwardOutput, StepOutput
from llm_engine.models.base import Model
from llm_engine.models.pooling import Pooling
from llm_engine.scheduling.output import GrammarBitmask, ModelRunnerOutput, SchedulerOutput


class PoolingOutput(StepOutput):
    def __init__(self, pooling: Pooling, model: Model, verifier: DraftVerifier) -> None:
        super().__init__(model, verifier)
        self._pooling, self._is_last = pooling, pooling.mode == "lasttoken"
        self._options: dict[int, tuple[int, bool | None]] = {}  # by slot, what pooling takes

    def prepare(self, plan: SchedulerOutput) -> None:
        for slot, request, *_ in plan.arrivals:
            self._options[slot] = request.pooling_start, request.normalize

    def project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        return (hidden,)

    def finish(
        self, forward: ForwardOutput, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        wait = self._states(forward, len(plan))
        counts = np.ones_like(plan.counts) if self._is_last else plan.counts
        options = [self._options[slot] for slot in plan.slots.tolist()]

        def result() -> ModelRunnerOutput:
            each = zip(np.split(wait()[0], counts.cumsum()[:-1]), options, strict=True)
            vectors = np.stack([self._pooling(states, *own) for states, own in each])
            token_ids = np.where(np.isfinite(vectors).all(axis=1), 0, -1).astype(np.int32)
            return ModelRunnerOutput(token_ids, embeddings=vectors)

        return result

    def warm_up(self, forward: ForwardOutput, sequences: int) -> None:
        self._states(forward, sequences)()

    def _states(self, forward: ForwardOutput, sequences: int) -> Download:
        backend, rows = self.backend, forward.tensors[0][: forward.tokens]
        if self._is_last:
            rows = backend.gather(rows, self.batch.last_rows[:sequences])
        backend.commit(
            backend.upload(np.zeros(sequences, np.int32)), self.batch, sequences, self.state
        )
        return backend.download([backend.join([rows], is_residual=True)])
