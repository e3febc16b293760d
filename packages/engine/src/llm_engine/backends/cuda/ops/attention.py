"""Launches the Triton kernels of paged attention."""

from functools import partial

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import reweigh as reweigh_kernel
from llm_engine.backends.cuda.kernels import rotary as rotary_kernel
from llm_engine.backends.cuda.kernels.attention import PagedAttention
from llm_engine.backends.ops import attention as ops
from llm_engine.backends.parameters import Norm


@ops.rotate_and_store.register("cuda")
def rotate_and_store(
    backend: CudaBackend,
    qkv: Tensor,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor | None,
    norms: tuple[Norm, Norm] | None,
) -> Tensor:
    width = cache.shape.heads * cache.shape.head_size
    queries = backend.token_rows("queries", len(qkv), width, backend.query_dtype)
    rotary_kernel.rotate_and_store(queries, qkv, batch, cache, rotary, norms)
    return queries


@ops.attention.register("cuda")
def attention(backend: CudaBackend, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    return _attention(backend, queries, batch, cache, None)


@ops.partial_attention.register("cuda")
def partial_attention(
    backend: CudaBackend, queries: Tensor, batch: Batch, cache: LayerCache
) -> tuple[Tensor, Tensor]:
    log_sums = backend.token_rows("log sums", len(queries), cache.shape.heads, torch.float32)
    return _attention(backend, queries, batch, cache, log_sums), log_sums


@ops.reweigh.register("cuda")
def reweigh(backend: CudaBackend, x: Tensor, log_sums: Tensor, shard: int, shards: int) -> None:
    reweigh_kernel.reweigh(x, log_sums, shard, shards)


ops.angles.register("cuda")(ops.angles.reference)  # a CUDA graph can hold these few torch ops


def _attention(
    backend: CudaBackend, queries: Tensor, batch: Batch, cache: LayerCache, log_sums: Tensor | None
) -> Tensor:
    paged = backend.cached(
        (PagedAttention, cache.shape, batch.key_counts is None),
        lambda: PagedAttention(
            cache, backend.query_dtype, backend.chip, backend.is_invariant, backend.empty
        ),
    )
    tokens, width = queries.shape
    out = backend.token_rows("attention", tokens, width, backend.dtype)
    launch = partial(paged, out, log_sums, queries, batch, cache)
    backend.launch_at_true_size(launch, tokens, len(batch.slots))  # for its grids and splits
    return out
