"""Rotates the queries and keys of latent attention, and writes the keys to the cache.

A block of the cache is [block_size, latent and then rotary key]. A query is laid out like a key.
"""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, Latent, LayerCache
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.entries import store_entries

_HEADS = 4  # in a tile


def store_latent(
    out: Tensor, queries: Latent, keys: Latent, batch: Batch, cache: LayerCache, rotary: Tensor
) -> None:
    shape, table = cache.shape, cache.block_table
    _store_latent[(len(out), triton.cdiv(shape.heads, _HEADS))](
        *(out, *queries, *keys, cache.blocks, table, batch.token_slots, batch.positions, rotary),
        *(table.stride(0), tuple(t.stride(0) for t in (*queries, *keys))),
        *(shape.heads, queries.rotary.shape[1] // shape.heads, shape.latent, rotary.shape[1]),
        *(cache.block_size, shape.shard, shape.shards, _HEADS),
        *map(triton.next_power_of_2, (shape.latent, rotary.shape[1])),
        **EXACT,
    )


@triton.jit
def _store_latent(
    out: tl.tensor,
    latents: tl.tensor,
    pairs: tl.tensor,
    key_latents: tl.tensor,
    key_pairs: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    table_stride: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,  # in `pairs`
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROTARY_COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(token_slots + token), tl.load(positions + token)
    if slot < 0:
        return
    head, angles = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], rotary + position * ROTARY
    into = out + (token * HEADS + head) * (LATENT + ROTARY)
    _copy(into, latents + token * STRIDES[0] + head * LATENT, head < HEADS, LATENT, COLUMNS)
    pairs += token * STRIDES[1] + (head + 1) * HEAD_SIZE - ROTARY
    _turn(into + LATENT, pairs, head < HEADS, angles, ROTARY, ROTARY_COLUMNS)

    if (tl.program_id(1) == 0) & (position % SHARDS == SHARD):
        local, one = position // SHARDS, tl.full((1, 1), 1, tl.int1)
        block = tl.load(table + slot * table_stride + local // BLOCK).to(tl.int64)
        entry = cache + (block * BLOCK + local % BLOCK) * (LATENT + ROTARY)
        _copy(entry, key_latents + token * STRIDES[2], one, LATENT, COLUMNS)
        _turn(entry + LATENT, key_pairs + token * STRIDES[3], one, angles, ROTARY, ROTARY_COLUMNS)


@triton.jit
def _copy(
    into: tl.tensor, rows: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    column = tl.arange(0, COLUMNS)[None, :]
    inside = live & (column < SIZE)
    store_entries(into + column, tl.load(rows + column, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _turn(
    into: tl.tensor,
    pairs: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Stores the first elements of the pairs, rotated, and then the second."""
    column = tl.arange(0, COLUMNS)[None, :]
    pair, inside = column % (SIZE // 2), live & (column < SIZE)
    a = tl.load(pairs + 2 * pair, inside, 0.0).to(tl.float32)
    b = tl.load(pairs + 2 * pair + 1, inside, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + pair), tl.load(angles + SIZE // 2 + pair)
    turned = tl.where(column < SIZE // 2, a * cos - b * sin, b * cos + a * sin)
    store_entries(into + column, turned, inside)
