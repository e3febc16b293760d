"""Launches the C++ kernels of latent attention."""

from torch import Tensor

from llm_engine.backends.buffers import Batch, Latent, LayerCache
from llm_engine.backends.cpu.arguments import fields_of
from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import latent as ops


@ops.latent_attention.register("cpu")
def latent_attention(
    backend: CpuBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
) -> Tensor:
    return _latent_attention(backend, queries, keys, batch, cache, rotary, None)


@ops.partial_latent_attention.register("cpu")
def partial_latent_attention(
    backend: CpuBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
) -> tuple[Tensor, Tensor]:
    log_sums = backend.launcher.activations(queries.latents, cache.shape.heads)
    return _latent_attention(backend, queries, keys, batch, cache, rotary, log_sums), log_sums


def _latent_attention(
    backend: CpuBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
    log_sums: Tensor | None,
) -> Tensor:
    launch, rows = backend.launcher.launch, queries.latents
    out = backend.launcher.activations(rows, rows.shape[1])
    common = fields_of(batch, cache, cache.shape) | {"rotary": rotary, "log_sums": log_sums}
    launch("store_latent", rows, latents=keys.latents, keys=keys.rotary, **common)
    launch("latent_attention", rows, out=out, absorbed=rows, queries=queries.rotary, **common)
    return out
