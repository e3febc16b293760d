"""Launches the C++ kernels that begin and end a step."""

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cpu.arguments import fields_of
from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import step as ops


@ops.prepare.register("cpu")
def prepare(backend: CpuBackend, batch: Batch, state: SlotState) -> None:
    backend.launcher.launch(
        "prepare", batch.slots, tokens=state.tokens, computed=state.computed, **fields_of(batch)
    )


@ops.commit.register("cpu")
def commit(
    backend: CpuBackend, chosen: Tensor, batch: Batch, sequences: int, state: SlotState
) -> Tensor:
    out = torch.empty(sequences, 3, dtype=torch.int32)
    backend.launcher.launch("commit", out, batch, state, out=out, chosen=chosen)
    return out
