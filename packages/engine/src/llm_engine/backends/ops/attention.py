"""Attention over the paged KV cache: whole, or in the shards of context parallelism."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.ops.examples import POSITIONS, SEQUENCES, ExampleInputs
from llm_engine.backends.ops.norm import norm
from llm_engine.backends.ops.registry import op
from llm_engine.backends.ops.step import entries_of
from llm_engine.backends.parameters import HeadOptions, Norm

CONTEXT_PARALLELISM = "context parallelism"
PLAIN_HEADS = HeadOptions()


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
    options: HeadOptions = PLAIN_HEADS,
) -> Tensor:
    """Normalizes and rotates each query and key head, and writes keys and values to the cache.

    A row of `qkv` is the query heads, the key heads and the value heads; it may be overwritten. A
    row of `rotary` is a position's cosines, then its sines; a narrow one turns only the start of
    each head. `norms` are RMS norms. Returns the queries, in the backend's own form. They hold
    until the next call. A shard of a cache gets only its own keys and values.

    What is too large for 16 bits becomes NaN, so that the request fails. 8 bits saturate.
    """
    shape, angles = cache.shape, batch.angles
    if angles is None and rotary is not None:
        angles = rotary[batch.positions]

    def turned(columns: Tensor, which: int) -> Tensor:
        heads: Tensor = columns.unflatten(1, (-1, shape.head_size))
        if norms is not None:
            heads = norm.bind(backend)(heads, None, norms[which])
        if angles is None:
            return heads
        start, rest = heads.tensor_split([angles.shape[1]], dim=-1)
        a, b = (start[..., ::2], start[..., 1::2]) if options.is_interleaved else start.chunk(2, -1)
        return torch.cat([rotate(a, b, angles), rest], dim=-1)

    edges = [shape.heads * shape.head_size, (shape.heads + shape.kv_heads) * shape.head_size]
    queries, keys, values = qkv.tensor_split(edges, dim=1)
    if options.has_keys:
        values = (values if options.has_values else keys).unflatten(1, (shape.kv_heads, -1))
        if options.value_eps:
            values = functional.rms_norm(values, [shape.value_size], None, options.value_eps)
        entries = turned(keys, 1), values * options.value_scale
        store(torch.cat([part.flatten(1) for part in entries], dim=1), batch, cache)
    if options.query_scales is None:
        return turned(queries, 0)
    return turned(queries, 0) * options.query_scales[batch.positions, None, None]


@op
def attention(backend: object, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
    """Attends over the cache: causally, unless the batch has `key_counts` or `last_seen`.

    If it has `first_rows`, the other rows of the result may hold anything. The result holds until
    the next call.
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
    outputs = queries.new_zeros(len(queries), shape.heads, shape.value_size)
    log_sums = queries.new_zeros(len(queries), shape.heads)
    for slot, rows in entries_of(batch):
        lasts = own = batch.positions[rows]
        if batch.key_counts is not None:
            lasts = _last_seen(shape, own, int(batch.key_counts[slot]))
        firsts = _first_seen(shape, own)  # the blocks before may be gone
        if shape.sees_ahead and batch.last_seen is not None:
            lasts = lasts.maximum(batch.last_seen[rows])
        positions = torch.arange(int(firsts[0]), int(lasts[-1]) + 1, device=queries.device)
        positions = positions[positions % shape.shards == shape.shard]
        keys, values = _keys_and_values(cache, slot, positions)
        scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * shape.scale
        if shape.soft_cap:
            scores = shape.soft_cap * torch.tanh(scores / shape.soft_cap)
        if (bias := cache.position_bias) is not None:
            reach = bias.shape[1] // 2
            scores += bias[:, (positions - own[:, None]).clamp(-reach, reach) + reach]
        seen = (positions >= firsts[:, None]) & (positions <= lasts[:, None])
        scores = scores.masked_fill(~seen, -torch.inf)
        if cache.sinks is not None and shape.shard == 0:
            scores = torch.cat([scores, cache.sinks[:, None, None].expand(-1, len(lasts), 1)], -1)
        # A query may see no key of a shard.
        weights = scores.softmax(dim=-1)[..., : len(positions)].where(seen, 0)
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
    shape = cache.shape
    used = (batch.token_slots >= 0) & (batch.positions % shape.shards == shape.shard)
    places = locate(cache, batch.token_slots[used], batch.positions[used])
    _entries(cache)[places] = rounded(entries[used].flatten(1) / _units(cache), cache)


def rounded(entries: Tensor, cache: LayerCache) -> Tensor:
    """Returns the entries as the cache keeps them."""
    largest = torch.finfo(_kept(cache)).max
    if cache.blocks.dtype == torch.uint8:
        entries = entries.clamp(-largest, largest)
    nearest = entries.where(entries.abs() <= largest, torch.nan).to(_kept(cache))
    return nearest.view(cache.blocks.dtype)


def as_floats(entries: Tensor, cache: LayerCache) -> Tensor:
    return entries.view(_kept(cache)).float()


def _kept(cache: LayerCache) -> torch.dtype:
    return torch.float8_e4m3fn if cache.blocks.dtype == torch.uint8 else cache.blocks.dtype


def _first_seen(shape: AttentionShape, positions: Tensor) -> Tensor:
    if not shape.window:
        return torch.zeros_like(positions)
    if shape.is_chunked:
        return positions - positions % shape.window
    return (positions - shape.window + 1).clamp(min=0)


def _last_seen(shape: AttentionShape, positions: Tensor, keys: int) -> Tensor:
    """The last key of each query that attends both ways."""
    if not shape.window:
        return torch.full_like(positions, keys - 1)
    origins = _first_seen(shape, positions) if shape.is_chunked else positions
    return (origins + shape.window).clamp(max=keys) - 1


def _keys_and_values(cache: LayerCache, slot: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each as float32 [positions, heads, its size]."""
    shape = cache.shape
    entries = as_floats(_entries(cache)[locate(cache, slot, positions)], cache)
    keys, values = (entries * _units(cache)).tensor_split([shape.kv_heads * shape.head_size], 1)

    def by_head(part: Tensor, size: int) -> Tensor:
        heads: Tensor = part.unflatten(1, (shape.kv_heads, size))
        return heads.repeat_interleave(shape.heads // shape.kv_heads, 1)

    values = keys[:, : shape.latent] if shape.latent else values
    return by_head(keys, shape.head_size), by_head(values, shape.value_size)


def _units(cache: LayerCache) -> Tensor | float:
    """The scale of each of a token's elements."""
    if cache.scales is None:
        return 1.0
    sizes = cache.shape.head_size, cache.shape.value_size
    return torch.cat([cache.scales[i].repeat_interleave(size) for i, size in enumerate(sizes)])


def _entries(cache: LayerCache) -> Tensor:
    """Views the cache with a row for each token: its key heads, and then its value heads."""
    return cache.blocks.view(-1, cache.shape.width)


def locate(cache: LayerCache, slots: Tensor | int, positions: Tensor) -> Tensor:
    size, local = cache.block_size, positions // cache.shape.shards
    return cache.block_table[slots, local // size].long() * size + local % size


@angles.example
def _(given: ExampleInputs) -> list[Tensor]:
    batch = given.batch()
    offsets = given.ints([0, token, 2 * token] for token in given.read(batch.token_ids).tolist())
    batch = replace(batch, shifts=given.ints([-4, 0, 3]), offsets=offsets)
    return [angles.bind(given.backend)(given.rotary(12), given.ints([0, 1, 2] * 4), batch)]


def _stored(
    given: ExampleInputs, shape: AttentionShape, *options: HeadOptions
) -> tuple[Tensor, Batch, LayerCache]:
    """Fills a cache, and returns the arguments with which the step attends over it."""
    cache, rotary, size = given.cache(shape), given.rotary(shape.head_size), shape.head_size
    query_norm, key_norm = (Norm(given.put(given.random(size)), None, 1e-6) for _ in "qk")
    for past in (True, False):
        qkv, batch = given.per_token(shape.heads * size + shape.width, past=past), given.batch(past)
        queries = rotate_and_store.bind(given.backend)(
            qkv, batch, cache, rotary, (query_norm, key_norm), *options
        )
    return queries, batch, cache


@rotate_and_store.example  # queries and cache are in the backend's own form, which only this reads
@attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    return [attention.bind(given.backend)(*_stored(given, AttentionShape(2, 1, 32, 0.1, 12)))]


@rotate_and_store.example
@attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    shape = AttentionShape(2, 1, 32, 0.1, 8, v_head_size=16, soft_cap=1.5, is_chunked=True)
    scales = given.put(1 + given.random(POSITIONS, scale=0.25))
    options = HeadOptions(value_eps=1e-6, value_scale=0.7, query_scales=scales, is_interleaved=True)
    queries, batch, cache = _stored(given, shape, options)
    cache = replace(cache, sinks=given.put(given.random(2)))
    return [attention.bind(given.backend)(queries, batch, cache)]


@attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    queries, batch, cache = _stored(given, AttentionShape(2, 1, 32, 0.1, 3))
    cache = replace(cache, position_bias=given.put(given.random(2, 3)))
    batch = replace(batch, key_counts=given.ints(each.length for each in SEQUENCES))
    return [attention.bind(given.backend)(queries, batch, cache)]


@partial_attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    shape = AttentionShape(2, 1, 32, 0.1, shards=2)
    return [*partial_attention.bind(given.backend)(*_stored(given, shape))]


@reweigh.example
def _(given: ExampleInputs) -> list[Tensor]:
    x, log_sums = given.per_token(2 * 16), given.per_token(3 * 2, torch.float32)
    reweigh.bind(given.backend)(x, log_sums, 1, 3)
    return [x]
