"""Carries out plans on one device: fills the fixed buffers, and replays the captured step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend, Download, eager
from llm_engine.decoding.prompt_logprobs import SLICE_ROWS, score_span
from llm_engine.decoding.sampler import allocate_state, load_arrivals
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.models.base import Model
from llm_engine.scheduling.plan import Masks, Plan, PromptSpan, Result
from llm_proto.sampling import MAX_LOGPROBS
from llm_proto.step import Logprobs


class Runner:
    """The executor of a single device. It only queues work, and so never waits."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        layout: KVLayout,
        max_model_len: int,
        blocks: int,
    ) -> None:
        def ints(*shape: int) -> Tensor:
            return backend.zeros(*shape, dtype=torch.int32)

        self.backend = backend
        self.model = model
        self.block_bytes = layout.block_bytes
        self._pools = layout.allocate(blocks)
        slots, tokens = backend.capacity
        self.state = allocate_state(backend, slots, max_model_len)
        self.block_tables = ints(len(layout.groups), slots, -(-max_model_len // layout.block_size))
        # All that the host says about a steady step, in one buffer for one upload.
        self._header = ints(2 + slots + slots + 1)
        self._uploaded = np.zeros(len(self._header), np.int32)
        sizes, batch_slots, starts = self._header.split([2, slots, slots + 1])
        self.batch = Batch(
            sizes=sizes,
            slots=batch_slots,
            starts=starts,
            token_ids=ints(tokens),
            positions=ints(tokens),
            token_slots=ints(tokens),
            last_rows=ints(slots),
            caches=layout.caches(self._pools, self.block_tables),
        )
        self._graph = eager(self._forward, self.batch)
        self._outputs: tuple[Tensor, ...] = ()

    def warm_up(self) -> None:
        """Run every op on empty batches, from the largest down, before any request arrives.

        That compiles every kernel, and takes as much memory as any real step will.
        """
        backend, (slots, tokens) = self.backend, self.backend.capacity
        backend.write(self.state.lengths, np.ones(slots, np.int32))  # so that none is sampled
        sizes = sorted({min(2**i, tokens) for i in range(tokens.bit_length() + 1)}, reverse=True)
        steps = [(size, min(size, slots)) for size in sizes]
        for size, count in [steps[0], *steps, (tokens, 1)]:  # a step's outputs outlive the next one
            self._outputs = self._graph(size, count)
            hidden, logits = self._outputs
            allowed = np.full((count, -(-logits.shape[1] // 32)), -1, np.int32)
            self._choose(count, MAX_LOGPROBS, Masks(np.arange(count, dtype=np.int32), allowed))()
        targets = np.zeros(min(tokens, 2 * SLICE_ROWS), np.int32)
        score_span(backend, self.model.head, hidden, PromptSpan(0, 0, targets, MAX_LOGPROBS))()

    def capture(self) -> None:
        self._graph = self.backend.capture(self._forward, self.batch)

    def forward(self, plan: Plan) -> None:
        self.backend.activate()
        if plan.arrivals:
            load_arrivals(self.backend, self.state, plan.arrivals)
        if plan.new_blocks:
            self._map_blocks(np.array(plan.new_blocks, np.int64))
        header, starts = np.zeros(len(self._header), np.int32), 2 + len(self.batch.slots)
        header[2 : 2 + len(plan)] = plan.slots
        header[starts + 1 : starts + 1 + len(plan)] = ends = np.cumsum(plan.counts)
        header[:2] = tokens, sequences = int(ends[-1]), len(plan)
        if not np.array_equal(header, self._uploaded):
            self.backend.write(self._header, header)
            self._uploaded = header
        self._outputs = self._graph(tokens, sequences)

    def sample(self, plan: Plan, masks: Masks | None) -> Callable[[], Result]:
        """Returns a function that waits for the result."""
        head, hidden = self.model.head, self._outputs[0]
        sampled = self._choose(len(plan), plan.logprobs, masks)
        spans = [score_span(self.backend, head, hidden, span) for span in plan.prompt_spans]

        def result() -> Result:
            ids, *columns = sampled()
            logprobs = Logprobs(*columns) if columns else None
            return Result(ids, logprobs, tuple(wait() for wait in spans))

        return result

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        values = self._as_blocks(into)
        self.backend.read_blocks(self._pools, blocks, values)
        # As integers, those that are not finite are the greatest of each sign. That is far faster.
        limits = np.array([np.inf, -np.inf], values.dtype)
        rows, signed, unsigned = (
            values.reshape(len(blocks), -1),
            f"i{values.itemsize}",
            f"u{values.itemsize}",
        )
        finite: NDArray[np.bool_] = rows.view(signed).max(axis=1) < limits.view(signed)[0]
        finite &= rows.view(unsigned).max(axis=1) < limits.view(unsigned)[1]
        return finite

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None:
        self.backend.write_blocks(self._pools, blocks, self._as_blocks(data))

    def _as_blocks(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        values = data.view(f"f{self.backend.kv_dtype.itemsize}")
        return values.reshape(-1, len(self._pools), self._pools[0].shape[1])

    def _choose(self, sequences: int, logprobs: int, masks: Masks | None) -> Download:
        backend, logits = self.backend, self._outputs[1][:sequences]
        if masks is not None:
            backend.restrict(logits, *map(backend.upload, masks))
        token_ids = backend.sample(logits, self.batch.slots[:sequences], self.state)
        scored = backend.logprobs(logits, token_ids, logprobs) if logprobs >= 0 else ()
        return backend.download([token_ids, *scored])

    def _map_blocks(self, changes: NDArray[np.int64]) -> None:
        groups, slots, width = self.block_tables.shape
        places = (np.arange(groups) * slots + changes[:, :1]) * width + changes[:, 1:2]
        blocks = changes[:, 2:].astype(np.int32)
        self.backend.write(self.block_tables.view(-1), blocks.ravel(), places.ravel())

    def _forward(self, batch: Batch) -> tuple[Tensor, ...]:
        self.backend.prepare(batch, self.state)
        hidden = self.model.forward(batch)
        return hidden, self.model.head(self.backend.gather(hidden, batch.last_rows))
