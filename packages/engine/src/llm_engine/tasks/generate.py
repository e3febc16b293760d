"""The task `generate`: tokens, their logprobs, and what became of drafts."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Download
from llm_engine.decoding.prompt_logprobs import SLICE_ROWS, score_span
from llm_engine.decoding.verifier import kept_entries
from llm_engine.execution.output import ForwardOutput, StepOutput
from llm_engine.models.loading import ModelLoader
from llm_engine.scheduling.output import (
    AcceptanceCounts,
    GrammarBitmask,
    ModelRunnerOutput,
    PromptSpan,
    SchedulerOutput,
)
from llm_engine.tasks.base import TaskSpec
from llm_proto.sampling import MAX_LOGPROBS
from llm_proto.step import Logprobs


def create_spec(loader: ModelLoader) -> TaskSpec:
    return TaskSpec(SamplingOutput)


class SamplingOutput(StepOutput):
    """Samples a token for each entry of the batch, and keeps the drafts that match."""

    def project(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        return hidden, self.model.head(self.backend.gather(hidden, batch.last_rows))

    def finish(
        self, forward: ForwardOutput, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        head, hidden = self.model.head, forward.tensors[0]
        sampled = self._choose(forward, len(plan), plan.logprobs, masks, plan.drafts is not None)
        spans = [score_span(self.backend, head, hidden, span) for span in plan.prompt_spans]

        def result() -> ModelRunnerOutput:
            columns, outcomes = sampled(), None
            if plan.drafts is not None:
                outcomes = AcceptanceCounts(*columns.pop().T)
                entries = kept_entries(outcomes)
                columns = [column[entries] for column in columns]
            logprobs = Logprobs(*columns[1:]) if columns[1:] else None
            return ModelRunnerOutput(
                columns[0], logprobs, tuple(wait() for wait in spans), outcomes
            )

        return result

    def warm_up(self, forward: ForwardOutput, sequences: int) -> None:
        (hidden, logits), tokens, entries = forward
        allowed = np.full((entries, -(-logits.shape[1] // 32)), -1, np.int32)
        masks = GrammarBitmask(np.arange(entries, dtype=np.int32), allowed)
        self._choose(forward, sequences, MAX_LOGPROBS, masks, has_drafts=True)()
        if tokens == self.backend.capacity.tokens:
            span = PromptSpan(0, 0, np.zeros(min(tokens, 2 * SLICE_ROWS), np.int32), MAX_LOGPROBS)
            score_span(self.backend, self.model.head, hidden, span)()

    def _choose(
        self,
        forward: ForwardOutput,
        sequences: int,
        logprobs: int,
        masks: GrammarBitmask | None,
        has_drafts: bool,
    ) -> Download:
        """Sample and commit. The download has tokens, logprobs, and then the drafts' outcomes."""
        backend, batch, entries = self.backend, self.batch, forward.entries
        logits = forward.tensors[1][:entries]
        if masks is not None:
            backend.restrict(logits, *map(backend.upload, masks))
        ends = batch.ends[:entries]
        chosen = backend.sample(logits, batch.slots[:entries], ends, self.state)
        outcomes = self.verifier.commit(chosen, logits, forward.tokens, sequences, has_drafts)
        scored = backend.logprobs(logits, chosen, logprobs, ends) if logprobs >= 0 else ()
        return backend.download([chosen, *scored, *([outcomes] if has_drafts else [])])
