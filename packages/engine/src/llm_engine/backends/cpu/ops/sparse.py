"""Launches the C++ kernels of sparse attention."""

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.cpu.arguments import fields_of
from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.cpu.ops.latent import store_and_attend
from llm_engine.backends.ops import sparse as ops

_PARTS_A_THREAD = 2


@ops.choose_positions.register("cpu")
def choose_positions(
    backend: CpuBackend,
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
    indexing: ops.Indexing,
) -> Tensor:
    launcher, count = backend.launcher, indexing.count
    chosen = launcher.allocate(queries, count, torch.int32).view(-1, count)
    candidates = torch.empty(_PARTS_A_THREAD * launcher.threads, count, dtype=torch.int64)
    common = fields_of(batch, cache, indexing) | {"chosen": chosen, "candidates": candidates}
    common |= {"blocks": indexing.keys_in(cache), "rotary": rotary}
    launcher.launch("store_index_keys", queries, keys=keys, **common)
    launcher.launch("choose_positions", queries, queries=queries, weights=weights, **common)
    launcher.launch("merge_choices", queries, **common)
    return chosen


ops.sparse_latent_attention.register("cpu")(store_and_attend)
