"""Carries out plans on one device: fills the fixed buffers, and replays the captured step."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend, Download
from llm_engine.backends.feed import Feed, Pass
from llm_engine.decoding.drafters.base import Blueprint, Buffers
from llm_engine.decoding.prompt_logprobs import SLICE_ROWS, score_span
from llm_engine.decoding.sampler import allocate_state, load_arrivals
from llm_engine.decoding.verifier import Verifier, kept_entries
from llm_engine.execution.inputs import Input
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.kv_pool import KVPool
from llm_engine.models.base import Model
from llm_engine.scheduling.plan import Drafted, Masks, Plan, PromptSpan, Result, Verdicts
from llm_proto.sampling import MAX_LOGPROBS
from llm_proto.step import Logprobs


class Runner:
    """The executor of a single device. It only queues work, and so never waits."""

    stages = 1

    def __init__(
        self,
        backend: Backend,
        model: Model,
        drafter: Blueprint | None,
        layout: KVLayout,
        max_model_len: int,
        inputs: Callable[[], list[Input]],
        blocks: int,
    ) -> None:
        self._inputs = inputs()
        self.backend = backend
        self.model = model
        self._pool = pool = KVPool(layout, blocks, max_model_len)
        self.block_bytes = pool.block_bytes
        (slots, tokens), head = backend.capacity, model.head
        self.state = allocate_state(backend, slots, max_model_len)
        taps, dtype = drafter.taps if drafter else (), backend.activation_dtype
        features = backend.zeros(tokens, len(taps) * head.inputs, dtype=dtype) if taps else None
        self._feed = Feed(
            backend,
            tokens,
            backend.most_entries,
            caches=pool.caches,
            taps=taps,
            features=features,
            key_counts=None if model.is_causal else self.state.lengths,
            **{name: field for each in self._inputs for name, field in each.fields.items()},
        )
        self.batch = self._feed.batch
        self._pass = Pass(backend, self._forward, self.batch)
        self._verifier = Verifier(
            Buffers(backend, self.state, self.batch, pool.draft_caches, head.outputs), drafter
        )
        self._outputs: tuple[Tensor, ...] = ()
        self._sizes = 0, 0  # the most tokens and entries that the step has

    @property
    def hidden(self) -> Tensor:
        """The final hidden states of the last step's tokens."""
        return self._outputs[0]

    def warm_up(self) -> None:
        """Run every op on empty batches, from the largest down, before any request arrives.

        That compiles every kernel, and takes as much memory as any real step will.
        """
        backend, slots = self.backend, self.backend.capacity.sequences
        backend.write(self.state.lengths, np.ones(slots, np.int32))  # so that none gets a token
        self._verifier.warm_up()
        for sizes in self._pass.warm_up_sizes():
            self._sizes, self._outputs = sizes, self._pass.graph(*sizes)
            self._warm_up_results(min(sizes[1], slots))
        for each in self._inputs:
            each.warm_up()

    def capture(self) -> None:
        if self.model.is_capturable:
            self._pass.capture()
        self._verifier.capture()

    def forward(self, plan: Plan) -> Callable[[], Drafted] | None:
        self.backend.activate()
        if plan.arrivals:
            load_arrivals(self.backend, self.state, plan.arrivals)
        if plan.new_blocks:
            self._pool.map_blocks(np.array(plan.new_blocks, np.int64))
        for each in self._inputs:
            each.fill(plan)
        room = int(plan.drafts.most.sum()) if plan.drafts else 0
        tokens, sequences = self._feed.fill(plan.slots, plan.counts, plan.counts, room)
        drafted = self._verifier.draft(plan, tokens, room)
        self._sizes = tokens + room, sequences + room
        self._outputs = self._pass.graph(*self._sizes)
        return drafted

    def sample(self, plan: Plan, masks: Masks | None) -> Callable[[], Result]:
        """Returns a function that waits for the result."""
        head, hidden = self.model.head, self.hidden
        sampled = self._choose(len(plan), plan.logprobs, masks, plan.drafts is not None)
        spans = [score_span(self.backend, head, hidden, span) for span in plan.prompt_spans]

        def result() -> Result:
            columns, verdicts = sampled(), None
            if plan.drafts is not None:
                verdicts = Verdicts(*columns.pop().T)
                entries = kept_entries(verdicts)
                columns = [column[entries] for column in columns]
            logprobs = Logprobs(*columns[1:]) if columns[1:] else None
            return Result(columns[0], logprobs, tuple(wait() for wait in spans), verdicts)

        return result

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        return self._pool.read_blocks(blocks, into)

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None:
        self._pool.write_blocks(blocks, data)

    def explain_stall(self) -> str:
        return ""

    def close(self, failure: str | None) -> None:
        """It has nothing that garbage collection does not free."""

    def _warm_up_results(self, sequences: int) -> None:
        (hidden, logits), (tokens, count) = self._outputs, self._sizes
        allowed = np.full((count, -(-logits.shape[1] // 32)), -1, np.int32)
        self._choose(
            sequences, MAX_LOGPROBS, Masks(np.arange(count, dtype=np.int32), allowed), True
        )()
        if tokens == self.backend.capacity.tokens:
            span = PromptSpan(0, 0, np.zeros(min(tokens, 2 * SLICE_ROWS), np.int32), MAX_LOGPROBS)
            score_span(self.backend, self.model.head, hidden, span)()

    def _choose(
        self, sequences: int, logprobs: int, masks: Masks | None, has_drafts: bool
    ) -> Download:
        """Gives each entry's token and logprobs, and then what became of any drafts."""
        backend, batch, entries = self.backend, self.batch, self._sizes[1]
        logits = self._outputs[1][:entries]
        if masks is not None:
            backend.restrict(logits, *map(backend.upload, masks))
        ends = batch.ends[:entries]
        chosen = backend.sample(logits, batch.slots[:entries], ends, self.state)
        verdicts = self._verifier.commit(chosen, logits, self._sizes[0], sequences, has_drafts)
        scored = backend.logprobs(logits, chosen, logprobs, ends) if logprobs >= 0 else ()
        return backend.download([chosen, *scored, *([verdicts] if has_drafts else [])])

    def _forward(self, batch: Batch) -> tuple[Tensor, ...]:
        self.backend.prepare(batch, self.state)
        hidden = self.model.forward(batch)
        return hidden, self.model.head(self.backend.gather(hidden, batch.last_rows))
