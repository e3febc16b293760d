"""Launches the Triton kernels of speculation."""

from collections.abc import Callable

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cuda.kernels import aligned, drafts, ratio
from llm_engine.backends.drafting import DraftOps


class CudaDraftOps(DraftOps):
    def __init__(
        self,
        empty: Callable[..., Tensor],
        choose: Callable[[Tensor, Tensor, Tensor, Tensor, SlotState], None],
    ) -> None:
        self._empty = empty
        self._choose = choose

    def match(self, slots: Tensor, widths: Tensor, least: int, most: int, state: SlotState) -> None:
        drafts.match(slots, widths, least, most, state)

    def propose(self, chosen: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> None:
        drafts.propose(chosen, slots, ends, state)

    def append(self, batch: Batch, tokens: int, sequences: int, state: SlotState) -> None:
        drafts.append(batch, tokens, sequences, state)

    def successors(self, batch: Batch, state: SlotState) -> Tensor:
        out = self._empty(len(batch.positions), dtype=torch.int32)
        drafts.successors(out, batch, state)
        return out

    def spread(self, logits: Tensor, columns: Tensor) -> Tensor:
        out = self._rows(len(logits), len(columns), logits.dtype)
        drafts.spread(out, logits, columns)
        return out

    def weigh(self, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> Tensor:
        out = self._rows(len(slots), logits.shape[1], torch.float32).zero_()
        self._choose(out, logits, slots, ends, state)
        return out

    def settle(
        self, chosen: Tensor, p: Tensor, q: Tensor, q_rows: Tensor, batch: Batch, state: SlotState
    ) -> None:
        ratio.settle(chosen, p, q, q_rows, batch, state)

    def _rows(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self._empty(rows, aligned(width), dtype=dtype)[:, :width]
