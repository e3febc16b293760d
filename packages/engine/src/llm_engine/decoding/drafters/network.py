"""What the drafters that have logits share: a draw for each token, and the ratio rule."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.input_buffers import CapturedForward
from llm_engine.decoding.drafters.base import Drafter, DrafterBuffers
from llm_engine.scheduling.output import ScheduledDrafts, SchedulerOutput
from llm_engine.scheduling.slots import Indices
from llm_proto.speculation import MAX_DRAFT_TOKENS, SpeculativeConfig


class NetworkDrafter(Drafter):
    """A drafter that samples its tokens from a network's logits.

    It uses the target's parameters and noise, and so agrees with it more often.
    """

    passes: list[CapturedForward]  # whose first results are logits

    def __init__(self, config: SpeculativeConfig, buffers: DrafterBuffers) -> None:
        backend, entries = buffers.backend, len(buffers.batch.slots)
        self.buffers = buffers
        # Row i says that every entry ends i tokens on. All rows are aligned alike.
        ends = np.arange(MAX_DRAFT_TOKENS + 1, dtype=np.int32)[:, None].repeat(
            -(-entries // 4) * 4, 1
        )
        self._ends = backend.upload(ends)
        self._q: Tensor | None = None  # the distribution of each draft token in the step
        if config.acceptance == "ratio":
            self._q = backend.zeros(entries, buffers.vocab_size, dtype=torch.float32)
            self._q_rows = backend.zeros(len(buffers.state.lengths), dtype=torch.int32)

    @abstractmethod
    def logits(
        self, depth: int, rows: Indices, plan: SchedulerOutput, drafts: ScheduledDrafts
    ) -> tuple[Tensor, Tensor]:
        """The logits of token `depth` of these rows' drafts, and their slots on the device."""

    def draft(self, plan: SchedulerOutput, drafts: ScheduledDrafts) -> None:
        firsts = (drafts.most.cumsum() - drafts.most).astype(np.int32)
        if self._q is not None:
            self.buffers.backend.write(self._q_rows, firsts, plan.slots)
        for depth in range(max(int(drafts.most.max()), 1)):
            rows = np.flatnonzero(drafts.most > depth)
            logits, slots = self.logits(depth, rows, plan, drafts)
            if len(rows):
                self._propose(logits, slots, self._ends[depth + 1], firsts[rows] + depth)

    def adjust_choices(self, chosen: Tensor, logits: Tensor) -> None:
        if self._q is not None:
            ops, state = self.buffers.backend.drafting, self.buffers.state
            batch = self.buffers.batch.first(0, len(chosen))
            p = ops.weigh(logits, batch.slots, batch.ends, state)
            ops.settle(chosen, p, self._q, self._q_rows, batch, state)

    def warm_up(self) -> None:
        for each in self.passes:
            for tokens, entries in each.warm_up_sizes():
                logits = each.graph(tokens, entries)[0]
                self._propose(logits, each.batch.slots, self._ends[0], np.zeros(entries, np.int32))

    def capture(self) -> None:
        for each in self.passes:
            each.capture()

    def _propose(self, logits: Tensor, slots: Tensor, ends: Tensor, q_rows: np.ndarray) -> None:
        backend, state, count = self.buffers.backend, self.buffers.state, len(q_rows)
        logits, slots, ends = logits[:count], slots[:count], ends[:count]
        backend.drafting.propose(backend.sample(logits, slots, ends, state), slots, ends, state)
        if self._q is not None:
            q = backend.drafting.weigh(logits, slots, ends, state)
            backend.put(self._q, q, backend.upload(q_rows))
