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
    return store_and_attend(backend, queries, keys, batch, cache, rotary)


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
    return store_and_attend(backend, queries, keys, batch, cache, rotary, None, log_sums), log_sums


def store_and_attend(
    backend: CpuBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
    chosen: Tensor | None = None,
    log_sums: Tensor | None = None,
) -> Tensor:
    """Attends to the `chosen` positions, or else to all."""
    launch, rows = backend.launcher.launch, queries.latents
    out = backend.launcher.activations(rows, rows.shape[1])
    common = fields_of(batch, cache, cache.shape)
    common |= {"rotary": rotary, "chosen": chosen, "log_sums": log_sums}
    launch("store_latent", rows, latents=keys.latents, keys=keys.rotary, **common)
    launch("latent_attention", rows, out=out, absorbed=rows, queries=queries.rotary, **common)
    return out
