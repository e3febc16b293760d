"""Launches the C++ kernels of speculation."""

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cpu.arguments import fields_of
from llm_engine.backends.cpu.launcher import Launcher
from llm_engine.backends.drafting import DraftOps


class CpuDraftOps(DraftOps):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._launch = launcher.launch

    def match(self, slots: Tensor, widths: Tensor, least: int, most: int, state: SlotState) -> None:
        self._launch("match", slots, state, slots=slots, widths=widths, least=least, most=most)

    def propose(self, chosen: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> None:
        self._launch("propose", slots, state, chosen=chosen, slots=slots, ends=ends)

    def append(self, batch: Batch, tokens: int, sequences: int, state: SlotState) -> None:
        self._launch("append", batch.slots, batch, state, first_row=tokens, sequences=sequences)

    def successors(self, batch: Batch, state: SlotState) -> Tensor:
        out = self._launcher.allocate(batch.positions, 1, torch.int32)
        self._launch("successors", out, out=out, tokens=state.tokens, **fields_of(batch))
        return out

    def spread(self, logits: Tensor, columns: Tensor) -> Tensor:
        out = self._launcher.activations(logits, len(columns))
        self._launch("spread", logits, out=out, logits=logits, columns=columns)
        return out

    def weigh(self, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> Tensor:
        out = self._launcher.activations(slots, logits.shape[1])
        self._launch("weigh", slots, state, out=out, logits=logits, slots=slots, ends=ends)
        return out

    def settle(
        self, chosen: Tensor, p: Tensor, q: Tensor, q_rows: Tensor, batch: Batch, state: SlotState
    ) -> None:
        self._launch("settle", chosen, batch, state, chosen=chosen, p=p, q=q, q_rows=q_rows)
