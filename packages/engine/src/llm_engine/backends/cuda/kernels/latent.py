"""Attention in latent space. A program is one token, so prefill and decode give the same bits.

A block of the cache is [block_size, latent and then rotary key].
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, Latent, LayerCache
from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.entries import (
    converts_fp8,
    load_entries,
    narrow,
    store_entries,
)
from llm_engine.backends.cuda.kernels.softmax import finish, kept_before, log_sum, nothing, weigh


@dataclass(frozen=True)
class LatentTiling:
    """The constants of the kernels of latent attention."""

    heads: int
    latent: int
    rotary: int
    block: int
    shard: int
    shards: int
    scale: float  # to scores in base 2
    is_fp32: bool  # are the queries; otherwise they are fp16
    converts_fp8: bool
    latent_columns: int
    rotary_columns: int
    keys: int  # in a turn of the loop
    rows: int = 16  # heads in a tile


def latent_attention(
    out: Tensor,
    log_sums: Tensor | None,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
    query_dtype: torch.dtype,
    chip: DeviceProperties,
) -> None:
    shape, table = cache.shape, cache.block_table
    sizes = LatentTiling(
        heads=shape.heads,
        latent=shape.latent,
        rotary=rotary.shape[1],
        block=cache.block_size,
        shard=shape.shard,
        shards=shape.shards,
        scale=shape.scale * math.log2(math.e),
        is_fp32=query_dtype == torch.float32,
        converts_fp8=converts_fp8(chip),
        latent_columns=max(triton.next_power_of_2(shape.latent), 16),
        rotary_columns=max(triton.next_power_of_2(rotary.shape[1]), 16),
        keys=64 // query_dtype.itemsize,
    )
    common = cache.blocks, table, batch.token_slots, batch.positions, rotary, table.stride(0), sizes
    _store_latent[(len(out),)](*keys, *common, *(t.stride(0) for t in keys), **EXACT)
    _attend_latent[(len(out), triton.cdiv(shape.heads, sizes.rows))](
        *(out, log_sums, *queries, *common, *(t.stride(0) for t in (out, *queries))),
        queries.rotary.shape[1] // shape.heads,
        num_warps=8,
        num_stages=2,
        **EXACT,
    )


@triton.jit
def _turned(pairs: tl.tensor, live: tl.tensor, angles: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """[rows, columns]: the first elements of the pairs, rotated, and then the second."""
    column = tl.arange(0, S.rotary_columns)[None, :]
    pair, inside = column % (S.rotary // 2), column < S.rotary
    a = tl.load(pairs + 2 * pair, live & inside, 0.0).to(tl.float32)
    b = tl.load(pairs + 2 * pair + 1, live & inside, 0.0).to(tl.float32)
    cos, sin = tl.load(angles + pair), tl.load(angles + S.rotary // 2 + pair)
    return tl.where(column < S.rotary // 2, a * cos - b * sin, b * cos + a * sin)


@triton.jit
def _store_latent(
    latents: tl.tensor,
    pairs: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    table_stride: tl.tensor,
    S: tl.constexpr,
    LATENTS_STRIDE: tl.constexpr,
    PAIRS_STRIDE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(token_slots + token), tl.load(positions + token)
    if (slot < 0) | (position % S.shards != S.shard):
        return
    local = position // S.shards
    block = tl.load(table + slot * table_stride + local // S.block).to(tl.int64)
    cache += (block * S.block + local % S.block) * (S.latent + S.rotary)
    column = tl.arange(0, S.latent_columns)
    latent = tl.load(latents + token * LATENTS_STRIDE + column, column < S.latent, 0.0)
    store_entries(cache + column, latent.to(tl.float32), column < S.latent)
    rest = tl.arange(0, S.rotary_columns)[None, :]
    key = _turned(pairs + token * PAIRS_STRIDE, rest >= 0, rotary + position * S.rotary, S)
    store_entries(cache + S.latent + rest, key, rest < S.rotary)


@triton.jit
def _attend_latent(
    out: tl.tensor,
    log_sums: tl.tensor,  # [tokens, heads], or None
    latents: tl.tensor,
    pairs: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    table_stride: tl.tensor,
    S: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    LATENTS_STRIDE: tl.constexpr,
    PAIRS_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(token_slots + token), tl.load(positions + token)
    if slot < 0:
        return
    head = tl.program_id(1) * S.rows + tl.arange(0, S.rows)[:, None]
    column, rest = tl.arange(0, S.latent_columns)[None, :], tl.arange(0, S.rotary_columns)[None, :]
    inside = (head < S.heads) & (column < S.latent)
    query = tl.load(latents + token * LATENTS_STRIDE + head * S.latent + column, inside, 0.0)
    query = narrow(query.to(tl.float32), tl.float32 if S.is_fp32 else tl.float16)
    pairs += token * PAIRS_STRIDE + (head + 1) * HEAD_SIZE - S.rotary
    turned = narrow(_turned(pairs, head < S.heads, rotary + position * S.rotary, S), query.dtype)

    table += slot * table_stride
    result, end = nothing(S.rows, S.latent_columns), kept_before(position + 1, S)
    scale = tl.full((), S.scale, tl.float32)
    for base in range(0, end, S.keys):
        key = base + tl.arange(0, S.keys)
        block = tl.load(table + key // S.block, key < end, 0).to(tl.int64)
        entry = cache + ((block * S.block + key % S.block) * (S.latent + S.rotary))[:, None]
        held = (key < end)[:, None]
        values = load_entries(
            entry + column, held & (column < S.latent), query.dtype, S.converts_fp8
        )
        ends = load_entries(
            entry + S.latent + rest, held & (rest < S.rotary), query.dtype, S.converts_fp8
        )
        scores = tl.dot(query, tl.trans(values), input_precision="ieee")
        scores = tl.dot(turned, tl.trans(ends), scores, "ieee")
        result = weigh(result, scores, (key < end)[None, :], values, scale)
    tl.store(out + token * OUT_STRIDE + head * S.latent + column, finish(result), inside)
    if log_sums is not None:
        tl.store(log_sums + token * S.heads + head, log_sum(result)[:, None], head < S.heads)
