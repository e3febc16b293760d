"""Launches the Triton kernels of latent attention."""

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, Latent, LayerCache
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels.latent import store_latent
from llm_engine.backends.cuda.ops.attention import attend
from llm_engine.backends.ops import latent as ops


@ops.latent_attention.register("cuda")
def latent_attention(
    backend: CudaBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
) -> Tensor:
    return attend(backend, stored(backend, queries, keys, batch, cache, rotary), batch, cache, None)


@ops.partial_latent_attention.register("cuda")
def partial_latent_attention(
    backend: CudaBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
) -> tuple[Tensor, Tensor]:
    joined = stored(backend, queries, keys, batch, cache, rotary)
    log_sums = backend.empty(len(joined), cache.shape.heads, dtype=torch.float32)
    return attend(backend, joined, batch, cache, log_sums), log_sums


def stored(
    backend: CudaBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
) -> Tensor:
    """Stores the keys, and returns the queries as attention takes them."""
    width = cache.shape.heads * cache.shape.head_size
    joined = backend.empty(len(queries.latents), width, dtype=backend.query_dtype)
    store_latent(joined, queries, keys, batch, cache, rotary)
    return joined
