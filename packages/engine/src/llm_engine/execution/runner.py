"""Carries out plans on one device: fills the fixed buffers, and replays the captured step."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend, eager
from llm_engine.decoding.prompt_logprobs import score_span
from llm_engine.decoding.sampler import allocate_state, load_arrivals
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.models.base import Model
from llm_engine.scheduling.plan import Plan, Result
from llm_proto.settings import EngineSettings
from llm_proto.step import Logprobs


class Runner:
    """The executor of a single device. It only queues work, and so never waits."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        layout: KVLayout,
        blocks: int,
        settings: EngineSettings,
        max_model_len: int,
    ) -> None:
        def ints(*shape: int) -> Tensor:
            return backend.zeros(*shape, dtype=torch.int32)

        self.backend = backend
        self.model = model
        slots, tokens = settings.max_num_seqs, settings.max_num_batched_tokens
        self.state = allocate_state(backend, slots, max_model_len)
        self.block_tables = ints(len(layout.groups), slots, -(-max_model_len // layout.block_size))
        # All that the host says about a steady step, in one buffer for one upload.
        self._header = ints(2 + slots + slots + 1)
        sizes, batch_slots, starts = self._header.split([2, slots, slots + 1])
        self.batch = Batch(
            sizes=sizes,
            slots=batch_slots,
            starts=starts,
            token_ids=ints(tokens),
            positions=ints(tokens),
            token_slots=ints(tokens),
            last_rows=ints(slots),
            caches=layout.allocate(blocks, self.block_tables),
        )
        capture = eager if settings.enforce_eager else backend.capture
        self._graph = capture(self._forward, self.batch)
        self._outputs: tuple[Tensor, ...] = ()

    def forward(self, plan: Plan) -> None:
        if plan.arrivals:
            load_arrivals(self.backend, self.state, plan.arrivals)
        if plan.new_blocks:
            self._map_blocks(np.array(plan.new_blocks, np.int64))
        header, starts = np.zeros(len(self._header), np.int32), 2 + len(self.batch.slots)
        header[2 : 2 + len(plan)] = plan.slots
        header[starts + 1 : starts + 1 + len(plan)] = ends = np.cumsum(plan.counts)
        header[:2] = tokens, sequences = int(ends[-1]), len(plan)
        self.backend.write(self._header, header)
        self._outputs = self._graph(tokens, sequences)

    def sample(self, plan: Plan) -> Callable[[], Result]:
        """Returns a function that waits for the result."""
        backend, (hidden, logits) = self.backend, self._outputs
        logits = logits[: len(plan)]
        token_ids = backend.sample(logits, self.batch.slots[: len(plan)], self.state)
        scored = backend.logprobs(logits, token_ids, plan.logprobs) if plan.logprobs >= 0 else ()
        spans = [score_span(backend, self.model.head, hidden, span) for span in plan.prompt_spans]
        sampled = backend.download([token_ids, *scored])

        def result() -> Result:
            ids, *columns = sampled()
            logprobs = Logprobs(*columns) if columns else None
            return Result(ids, logprobs, tuple(wait() for wait in spans))

        return result

    def _map_blocks(self, changes: NDArray[np.int64]) -> None:
        groups, slots, width = self.block_tables.shape
        places = (np.arange(groups) * slots + changes[:, :1]) * width + changes[:, 1:2]
        blocks = changes[:, 2:].astype(np.int32)
        self.backend.write(self.block_tables.view(-1), blocks.ravel(), places.ravel())

    def _forward(self, batch: Batch) -> tuple[Tensor, ...]:
        self.backend.prepare(batch, self.state)
        hidden = self.model.forward(batch)
        return hidden, self.model.head(self.backend.gather(hidden, batch.last_rows))
