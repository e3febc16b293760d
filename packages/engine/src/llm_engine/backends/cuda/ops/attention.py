"""Launches the Triton kernels of paged attention."""

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.cuda.attention import PagedAttention
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import reweigh as reweigh_kernel
from llm_engine.backends.cuda.kernels import rotary as rotary_kernel
from llm_engine.backends.ops import attention as ops
from llm_engine.backends.parameters import HeadOptions, Norm


@ops.rotate_and_store.register("cuda")
def rotate_and_store(
    backend: CudaBackend,
    qkv: Tensor,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor | None,
    norms: tuple[Norm, Norm] | None,
    options: HeadOptions = ops.PLAIN_HEADS,
) -> Tensor:
    width = cache.shape.heads * cache.shape.head_size
    queries = backend.empty(len(qkv), width, dtype=backend.query_dtype)
    rotary_kernel.rotate_and_store(queries, qkv, batch, cache, rotary, norms, options)
    return queries


@ops.attention.register("cuda")
def attention(backend: CudaBackend, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    return attend(backend, queries, batch, cache, None)


@ops.partial_attention.register("cuda")
def partial_attention(
    backend: CudaBackend, queries: Tensor, batch: Batch, cache: LayerCache
) -> tuple[Tensor, Tensor]:
    log_sums = backend.empty(len(queries), cache.shape.heads, dtype=torch.float32)
    return attend(backend, queries, batch, cache, log_sums), log_sums


@ops.reweigh.register("cuda")
def reweigh(backend: CudaBackend, x: Tensor, log_sums: Tensor, shard: int, shards: int) -> None:
    reweigh_kernel.reweigh(x, log_sums, shard, shards)


ops.angles.register("cuda")(ops.angles.reference)  # a CUDA graph can hold these few torch ops


def attend(
    backend: CudaBackend, queries: Tensor, batch: Batch, cache: LayerCache, log_sums: Tensor | None
) -> Tensor:
    shape = cache.shape
    key = PagedAttention, shape, cache.block_size
    width = shape.heads * shape.value_size
    out = backend.empty(len(queries), width, dtype=backend.dtype)
    backend.cached(key, lambda: PagedAttention(backend, cache))(
        out, log_sums, queries, batch, cache
    )
    return out
