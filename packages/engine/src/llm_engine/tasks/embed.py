"""The task `embed`: a sequence's one result is its pooled hidden states."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Download
from llm_engine.decoding.verifier import DraftVerifier
from llm_engine.execution.output import ForwardOutput, StepOutput
from llm_engine.models.base import Model
from llm_engine.models.loading import ModelLoader
from llm_engine.models.pooling import Pooling
from llm_engine.scheduling.output import GrammarBitmask, ModelRunnerOutput, SchedulerOutput
from llm_engine.tasks.base import TaskSpec
from llm_proto.errors import InvalidRequest
from llm_proto.request import Request


def create_spec(loader: ModelLoader) -> TaskSpec:
    pooling = loader.pooling
    assert pooling is not None
    needs_whole_prompt = pooling.mode != "lasttoken" or not loader.is_causal
    output = partial(PoolingOutput, pooling)
    return TaskSpec(output, _check, needs_whole_prompt, pooling.reads_first_row)


def _check(request: Request) -> None:
    params = request.params
    if params.logprobs is not None or params.prompt_logprobs is not None or request.is_guided:
        raise InvalidRequest("model: it only pools, and has no logprobs or constraints.", "model")


class PoolingOutput(StepOutput):
    """Pools each sequence's hidden states on the host, into one vector."""

    samples = False

    def __init__(self, pooling: Pooling, model: Model, verifier: DraftVerifier) -> None:
        super().__init__(model, verifier)
        self._pooling, self._is_last = pooling, pooling.mode == "lasttoken"
        # Whether the forward pass leaves one row for each sequence.
        self._is_by_entry = bool(pooling.tokens) or self.batch.first_rows is not None
        self._options: dict[int, tuple[int, bool | None]] = {}  # by slot, what pooling takes

    def prepare(self, plan: SchedulerOutput) -> None:
        for slot, request, *_ in plan.arrivals:
            self._options[slot] = request.pooling_start, request.normalize

    def project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        if not (tokens := self._pooling.tokens):
            return (hidden,)
        logits = self.model.head(self.backend.gather(hidden, batch.last_rows))
        return (self.backend.join([logits[:, i : i + 1] for i in tokens], is_residual=True),)

    def finish(
        self, forward: ForwardOutput, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        wait = self._states(forward, len(plan))
        counts = np.ones_like(plan.counts) if self._is_last or self._is_by_entry else plan.counts
        options = [self._options[slot] for slot in plan.slots.tolist()]
        layers = self.model.pooled_layers

        def result() -> ModelRunnerOutput:
            each = zip(np.split(wait()[0], counts.cumsum()[:-1]), options, strict=True)
            vectors = np.stack([self._pooling(states, *own, layers) for states, own in each])
            token_ids = np.where(np.isfinite(vectors).all(axis=1), 0, -1).astype(np.int32)
            return ModelRunnerOutput(token_ids, embeddings=vectors)

        return result

    def warm_up(self, forward: ForwardOutput, sequences: int) -> None:
        self._states(forward, sequences)()

    def _states(self, forward: ForwardOutput, sequences: int) -> Download:
        backend, rows = self.backend, forward.tensors[0][: forward.tokens]
        if self._is_by_entry:
            rows = forward.tensors[0][:sequences]
        elif self._is_last:
            rows = backend.gather(rows, self.batch.last_rows[:sequences])
        backend.commit(
            backend.upload(np.zeros(sequences, np.int32)), self.batch, sequences, self.state
        )
        return backend.download([backend.join([rows], is_residual=True)])
