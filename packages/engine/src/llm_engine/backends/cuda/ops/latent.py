"""Launches the Triton kernels of latent attention."""

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, Latent, LayerCache
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import latent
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
    out = backend.empty(*queries.latents.shape, dtype=backend.dtype)
    latent.latent_attention(
        out, None, queries, keys, batch, cache, rotary, backend.query_dtype, backend.chip
    )
    return out


@ops.partial_latent_attention.register("cuda")
def partial_latent_attention(
    backend: CudaBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
) -> tuple[Tensor, Tensor]:
    out = backend.empty(*queries.latents.shape, dtype=backend.dtype)
    log_sums = backend.empty(len(out), cache.shape.heads, dtype=torch.float32)
    latent.latent_attention(
        out, log_sums, queries, keys, batch, cache, rotary, backend.query_dtype, backend.chip
    )
    return out, log_sums
