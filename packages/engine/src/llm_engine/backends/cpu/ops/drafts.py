"""Launches the C++ kernels of speculation."""

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cpu.arguments import fields_of
from llm_engine.backends.cpu.backend import CpuDraftOps
from llm_engine.backends.ops import drafts as ops


@ops.match.register("cpu")
def match(
    drafting: CpuDraftOps, slots: Tensor, widths: Tensor, least: int, most: int, state: SlotState
) -> None:
    drafting.launcher.launch(
        "match", slots, state, slots=slots, widths=widths, least=least, most=most
    )


@ops.propose.register("cpu")
def propose(
    drafting: CpuDraftOps, chosen: Tensor, slots: Tensor, ends: Tensor, state: SlotState
) -> None:
    drafting.launcher.launch("propose", slots, state, chosen=chosen, slots=slots, ends=ends)


@ops.append.register("cpu")
def append(
    drafting: CpuDraftOps, batch: Batch, tokens: int, sequences: int, state: SlotState
) -> None:
    drafting.launcher.launch(
        "append", batch.slots, batch, state, first_row=tokens, sequences=sequences
    )


@ops.successors.register("cpu")
def successors(drafting: CpuDraftOps, batch: Batch, state: SlotState) -> Tensor:
    out = drafting.launcher.allocate(batch.positions, 1, torch.int32)
    drafting.launcher.launch("successors", out, out=out, tokens=state.tokens, **fields_of(batch))
    return out


@ops.spread.register("cpu")
def spread(drafting: CpuDraftOps, logits: Tensor, columns: Tensor) -> Tensor:
    out = drafting.launcher.activations(logits, len(columns))
    drafting.launcher.launch("spread", logits, out=out, logits=logits, columns=columns)
    return out


@ops.weigh.register("cpu")
def weigh(
    drafting: CpuDraftOps, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState
) -> Tensor:
    out = drafting.launcher.activations(slots, logits.shape[1])
    drafting.launcher.launch("weigh", slots, state, out=out, logits=logits, slots=slots, ends=ends)
    return out


@ops.settle.register("cpu")
def settle(
    drafting: CpuDraftOps,
    chosen: Tensor,
    p: Tensor,
    q: Tensor,
    q_rows: Tensor,
    batch: Batch,
    state: SlotState,
) -> None:
    drafting.launcher.launch("settle", chosen, batch, state, chosen=chosen, p=p, q=q, q_rows=q_rows)
