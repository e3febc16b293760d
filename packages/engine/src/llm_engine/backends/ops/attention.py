"""Attention over the paged KV cache: whole, or in the shards of context parallelism."""

from dataclasses import replace

import torch
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.norm import norm
from llm_engine.backends.ops.registry import op
from llm_engine.backends.ops.step import entries_of
from llm_engine.backends.parameters import Norm

CONTEXT_PARALLELISM = "context parallelism"


@op
def angles(backend: object, rotary: Tensor, axes: Tensor, batch: Batch) -> Tensor:
    """Returns `Batch.angles`: column i of `rotary`, at the token's place along `axes[i]`."""
    assert batch.shifts is not None
    assert batch.offsets is not None
    places = batch.positions + batch.shifts[batch.token_slots.clamp(min=0)]
    places = places[:, None] + batch.offsets[:, axes]
    return rotary.gather(0, places.clamp(0, len(rotary) - 1).long())


@op
def rotate_and_store(
    backend: object,
    qkv: Tensor,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor | None,
    norms: tuple[Norm, Norm] | None,
) -> Tensor:
    """Normalizes and rotates each query and key head, and writes keys and values to the cache.

    A row of `qkv` is the query heads, the key heads and the value heads; it may be overwritten. A
    row of `rotary` is a position's cosines, then its sines; a narrow one turns only the start of
    each head. `norms` are RMS norms. Returns the queries, in the backend's own form. They hold
    until the next call. A shard of a cache gets only its own keys and values.

    What is too large for 16 bits becomes NaN, so that the request fails. 8 bits saturate.
    """
    queries, keys, values = _split_heads(qkv, cache)
    angles = batch.angles
    if angles is None and rotary is not None:
        angles = rotary[batch.positions]
    for i, heads in enumerate((queries, keys)):
        if norms is not None:
            heads.copy_(norm.bind(backend)(heads, None, norms[i]))
        if angles is not None:
            turned = heads[..., : angles.shape[1]]
            first, second = turned.chunk(2, dim=-1)
            turned.copy_(rotate(first, second, angles))
    store(torch.stack([keys, values], dim=1), batch, cache)
    return queries


@op
def attention(backend: object, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    """Attends over the cache: causally, unless the batch has `key_counts`.

    The result holds until the next call.
    """
    return partial_attention.bind(backend)(queries, batch, cache)[0]


@op(feature=CONTEXT_PARALLELISM)
def partial_attention(
    backend: object, queries: Tensor, batch: Batch, cache: LayerCache
) -> tuple[Tensor, Tensor]:
    """Returns causal `attention` over one shard's keys, and each head's log sum exp(score).

    The log sums are float32 [rows, heads]. A query that sees no key gets zeros, and a log sum of
    -1e29 or less. Both results hold until the next call.
    """
    shape = cache.shape
    outputs = torch.zeros_like(queries[..., : shape.latent or shape.head_size])
    log_sums = queries.new_zeros(len(queries), shape.heads)
    for slot, rows in entries_of(batch):
        lasts = batch.positions[rows]
        if batch.key_counts is not None:
            lasts = torch.full_like(lasts, int(batch.key_counts[slot]) - 1)
        window = shape.window or int(lasts[-1]) + 1
        first = max(int(lasts[0]) - window + 1, 0)  # the blocks before it may be gone
        positions = torch.arange(first, int(lasts[-1]) + 1, device=queries.device)
        positions = positions[positions % shape.shards == shape.shard]
        entries = _entries(cache)[_locate(cache, slot, positions)].view(_kept(cache)).float()
        if cache.scales is not None:
            entries *= cache.scales[..., None]
        entries = entries.repeat_interleave(shape.heads // shape.kv_heads, 2)
        keys, values = entries[:, 0], entries[:, -1, :, : outputs.shape[-1]]
        scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * shape.scale
        distance = lasts[:, None] - positions
        seen = (distance >= 0) & (distance < window)
        scores = scores.masked_fill(~seen, -torch.inf)
        weights = scores.softmax(dim=-1).where(seen, 0)  # a query may see no key of a shard
        outputs[rows] = torch.einsum("hqk,khd->qhd", weights, values)
        log_sums[rows] = scores.logsumexp(dim=-1).T
    return outputs.flatten(1), log_sums


@op(feature=CONTEXT_PARALLELISM)
def reweigh(backend: object, x: Tensor, log_sums: Tensor, shard: int, shards: int) -> None:
    """Scales each head of a partial attention in place, so that the shards add up to the whole.

    `log_sums` is [rows, shards * heads]: those of all shards, side by side.
    """
    shares = log_sums.unflatten(1, (shards, -1)).softmax(dim=1)[:, shard]
    x.unflatten(1, (shares.shape[1], -1)).mul_(shares[..., None])


def rotate(a: Tensor, b: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def store(entries: Tensor, batch: Batch, cache: LayerCache) -> None:
    largest, shape = torch.finfo(_kept(cache)).max, cache.shape
    used = (batch.token_slots >= 0) & (batch.positions % shape.shards == shape.shard)
    places = _locate(cache, batch.token_slots[used], batch.positions[used])
    entries = entries[used] if cache.scales is None else entries[used] / cache.scales[..., None]
    if cache.blocks.dtype == torch.uint8:
        entries = entries.clamp(-largest, largest)
    rounded = entries.where(entries.abs() <= largest, torch.nan).to(_kept(cache))
    _entries(cache)[places] = rounded.view(cache.blocks.dtype)


def _kept(cache: LayerCache) -> torch.dtype:
    return torch.float8_e4m3fn if cache.blocks.dtype == torch.uint8 else cache.blocks.dtype


def _split_heads(qkv: Tensor, cache: LayerCache) -> tuple[Tensor, ...]:
    shape = cache.shape
    heads = qkv.unflatten(1, (-1, shape.head_size))
    return tuple(heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1))


def _entries(cache: LayerCache) -> Tensor:
    """Views the cache as [blocks * block_size, key or value, kv_heads, head_size]."""
    shape = cache.shape
    return cache.blocks.view(-1, 1 if shape.latent else 2, shape.kv_heads, shape.head_size)


def _locate(cache: LayerCache, slots: Tensor | int, positions: Tensor) -> Tensor:
    size, local = cache.block_size, positions // cache.shape.shards
    return cache.block_table[slots, local // size].long() * size + local % size


@angles.example
def _(given: ExampleInputs) -> list[Tensor]:
    batch = given.batch()
    offsets = given.ints([0, token, 2 * token] for token in given.read(batch.token_ids).tolist())
    batch = replace(batch, shifts=given.ints([-4, 0, 3]), offsets=offsets)
    return [angles.bind(given.backend)(given.rotary(12), given.ints([0, 1, 2] * 4), batch)]


def _stored(given: ExampleInputs, shape: AttentionShape) -> tuple[Tensor, Batch, LayerCache]:
    """Fills a cache, and returns the arguments with which the step attends over it."""
    cache, rotary, size = given.cache(shape), given.rotary(shape.head_size), shape.head_size
    query_norm, key_norm = (Norm(given.put(given.random(size)), None, 1e-6) for _ in "qk")
    for past in (True, False):
        qkv, batch = given.per_token(shape.heads * size + shape.width, past=past), given.batch(past)
        queries = rotate_and_store.bind(given.backend)(
            qkv, batch, cache, rotary, (query_norm, key_norm)
        )
    return queries, batch, cache


@rotate_and_store.example  # queries and cache are in the backend's own form, which only this reads
@attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    return [attention.bind(given.backend)(*_stored(given, AttentionShape(2, 1, 32, 0.1, 12)))]


@partial_attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    shape = AttentionShape(2, 1, 32, 0.1, shards=2)
    return [*partial_attention.bind(given.backend)(*_stored(given, shape))]


@reweigh.example
def _(given: ExampleInputs) -> list[Tensor]:
    x, log_sums = given.per_token(2 * 16), given.per_token(3 * 2, torch.float32)
    reweigh.bind(given.backend)(x, log_sums, 1, 3)
    return [x]
