"""The runner of a model that embeds: a sequence's one result is its pooled hidden states."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Download
from llm_engine.execution.runner import Runner
from llm_engine.models.pooling import Pooling
from llm_engine.scheduling.plan import Masks, Plan, Result


class Embedder(Runner):
    def __init__(self, pooling: Pooling, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pooling, self._is_last = pooling, pooling.mode == "lasttoken"

    def sample(self, plan: Plan, masks: Masks | None) -> Callable[[], Result]:
        wait = self._states(len(plan))
        counts = np.ones_like(plan.counts) if self._is_last else plan.counts

        def result() -> Result:
            vectors = np.stack([*map(self._pooling, np.split(wait()[0], counts.cumsum()[:-1]))])
            token_ids = np.where(np.isfinite(vectors).all(axis=1), 0, -1).astype(np.int32)
            return Result(token_ids, embeddings=vectors)

        return result

    def _warm_up_results(self, sequences: int) -> None:
        self._states(sequences)()

    def _states(self, sequences: int) -> Download:
        backend, rows = self.backend, self._outputs[0][: self._sizes[0]]
        if self._is_last:
            rows = backend.gather(rows, self.batch.last_rows[:sequences])
        backend.commit(
            backend.upload(np.zeros(sequences, np.int32)), self.batch, sequences, self.state
        )
        return backend.download([backend.join([rows], is_residual=True)])

    def _forward(self, batch: Batch) -> tuple[Tensor, ...]:
        self.backend.prepare(batch, self.state)
        return (self.model.forward(batch),)
