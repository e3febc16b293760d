"""Launches the C++ kernels of paged attention."""

from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.cpu.arguments import fields_of
from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import attention as ops
from llm_engine.backends.parameters import HeadOptions, Norm


@ops.angles.register("cpu")
def angles(backend: CpuBackend, rotary: Tensor, axes: Tensor, batch: Batch) -> Tensor:
    rows = batch.positions
    out = backend.launcher.activations(rows, rotary.shape[1])
    backend.launcher.launch("angles", rows, out=out, rotary=rotary, axes=axes, **fields_of(batch))
    return out


@ops.rotate_and_store.register("cpu")
def rotate_and_store(
    backend: CpuBackend,
    qkv: Tensor,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor | None,
    norms: tuple[Norm, Norm] | None,
    options: HeadOptions = ops.PLAIN_HEADS,
) -> Tensor:
    backend.launcher.launch(
        "rotate_and_store",
        qkv,
        options,
        qkv=qkv,
        rotary=rotary,
        query_norm=norms and norms[0].weight,
        key_norm=norms and norms[1].weight,
        eps=norms and norms[0].eps,
        **fields_of(batch, cache, cache.shape),
    )
    return qkv


@ops.attention.register("cpu")
def attention(backend: CpuBackend, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    return _attention(backend, queries, batch, cache, None)


@ops.partial_attention.register("cpu")
def partial_attention(
    backend: CpuBackend, queries: Tensor, batch: Batch, cache: LayerCache
) -> tuple[Tensor, Tensor]:
    log_sums = backend.launcher.activations(queries, cache.shape.heads)
    return _attention(backend, queries, batch, cache, log_sums), log_sums


@ops.reweigh.register("cpu")
def reweigh(backend: CpuBackend, x: Tensor, log_sums: Tensor, shard: int, shards: int) -> None:
    backend.launcher.launch("reweigh", x, x=x, log_sums=log_sums, shard=shard, shards=shards)


def _attention(
    backend: CpuBackend, queries: Tensor, batch: Batch, cache: LayerCache, log_sums: Tensor | None
) -> Tensor:
    out = backend.launcher.activations(queries, cache.shape.heads * cache.shape.value_size)
    common = fields_of(batch, cache, cache.shape)
    common |= {"log_sums": log_sums, "threads": backend.launcher.threads}
    backend.launcher.launch("attention", batch.slots, out=out, qkv=queries, **common)
    return out
