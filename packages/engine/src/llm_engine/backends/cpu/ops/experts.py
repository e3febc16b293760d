"""Launches the C++ kernels of a mixture of experts."""

import torch
from torch import Tensor

from llm_engine.backends.cpu.arguments import fields_of
from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.cpu.operands import operands
from llm_engine.backends.ops import experts as ops
from llm_engine.backends.parameters import Matrix, Routing


@ops.experts.register("cpu")
def experts(
    backend: CpuBackend, x: Tensor, logits: Tensor, routing: Routing, up: Matrix, down: Matrix
) -> Tensor:
    # Between dispatch and combine, there is a row for each row and expert, sorted by expert.
    launcher, chosen = backend.launcher, routing.chosen

    def table(columns: int, dtype: torch.dtype, copies: int = 1) -> Tensor:
        return launcher.allocate(x, copies * columns, dtype).view(-1, columns)

    ids, places = table(chosen, torch.int32), table(chosen, torch.int32)
    weights, blocks = table(chosen, torch.float32), table(3, torch.int32, chosen)
    launcher.launch("route", x, ids=ids, weights=weights, logits=logits, **fields_of(routing))
    launcher.launch("sort_pairs", x, places=places, blocks=blocks, ids=ids, **fields_of(up))
    pairs = launcher.activations(x, x.shape[1], chosen)
    before, after = (weights, None) if routing.weighs_inputs else (None, weights)
    launcher.launch("dispatch", x, out=pairs, x=x, weights=before, places=places)
    for matrix in (up, down):
        out = launcher.activations(x, matrix.outputs, chosen)
        common = operands(launcher, pairs, matrix, x, chosen)
        launcher.launch("expert_linear", x, out=out, blocks=blocks, chosen=chosen, **common)
        pairs = out
    out = launcher.activations(x, down.outputs)
    launcher.launch("combine", x, out=out, x=pairs, weights=after, places=places)
    return out
