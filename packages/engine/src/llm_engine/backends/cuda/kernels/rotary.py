"""Head norms and rotary embeddings, fused with the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.cuda.kernels.entries import BlockLayout, narrow, store_entries
from llm_engine.backends.cuda.kernels.overlap import overlapping, wait_for_inputs
from llm_engine.backends.parameters import HeadOptions, Norm


def rotate_and_store(
    queries: Tensor,
    qkv: Tensor,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor | None,
    norms: tuple[Norm, Norm] | None,
    options: HeadOptions,
) -> None:
    shape, rotary = cache.shape, rotary if batch.angles is None else batch.angles
    columns = triton.next_power_of_2(shape.head_size // 2)
    height = max(1, 1024 // columns)
    kv_heads = shape.kv_heads if options.has_keys else 0
    _rotate_and_store[(triton.cdiv(len(qkv) * (shape.heads + 2 * kv_heads), height),)](
        queries,
        qkv,
        cache.blocks,
        cache.scales,
        cache.block_table,
        batch.token_slots,
        batch.positions,
        rotary,
        norms and norms[0].weight,
        norms and norms[1].weight,
        options.query_scales,
        norms and norms[0].eps,
        cache.block_table.stride(0),
        len(qkv),
        qkv.stride(0),
        shape.heads,
        kv_heads,
        shape.head_size,
        shape.value_size,
        shape.head_size if rotary is None else rotary.shape[1],
        batch.angles is not None,
        options.is_interleaved,
        options.has_values,
        options.value_eps,
        options.value_scale,
        cache.block_size,
        *BlockLayout.of(shape, cache.block_size),
        shape.shard,
        shape.shards,
        height,
        columns,
        **overlapping(),
    )


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_store(
    queries: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    token_slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query_scales: tl.tensor,
    eps: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TURNED: tl.constexpr,  # the elements of a head that are rotated
    BY_TOKEN: tl.constexpr,  # are the rows of `rotary`
    IS_INTERLEAVED: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    VALUE_EPS: tl.constexpr,
    VALUE_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    PITCH: tl.constexpr,
    PLANES: tl.constexpr,
    VALUES_AT: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wait_for_inputs()
    # A row of the tile is one head of one token: a query, a key or a value.
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = (row // (HEADS + 2 * KV_HEADS)).to(tl.int64), row % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    pair = tl.arange(0, COLUMNS)[None, :]
    in_half, column, other = pair < SIZE // 2, pair, pair + SIZE // 2
    if IS_INTERLEAVED:
        column, other = 2 * pair, 2 * pair + 1
    elif TURNED < SIZE:  # the rest of the head is taken in pairs too
        column = tl.where(pair < TURNED // 2, pair, pair + TURNED // 2)
        other = tl.where(pair < TURNED // 2, pair + TURNED // 2, other)
    slot = tl.load(token_slots + token, token < tokens, -1)
    position = tl.load(positions + token, token < tokens, 0)
    inside = (slot >= 0) & in_half
    has_a, has_b = inside, inside
    if VALUE_SIZE < SIZE:
        size = tl.where(is_value, VALUE_SIZE, SIZE)
        has_a, has_b = inside & (column < size), inside & (other < size)

    # Sizes multiply last, so that the compiler still knows the addresses to be aligned.
    at = (
        qkv
        + token * STRIDE
        + (head if HAS_VALUES else head - is_value.to(tl.int32) * KV_HEADS) * SIZE
    )
    if VALUE_SIZE < SIZE:
        at -= tl.maximum(head - HEADS - KV_HEADS, 0) * (SIZE - VALUE_SIZE)
    a = tl.load(at + column, has_a, 0.0).to(tl.float32)
    b = tl.load(at + other, has_b, 0.0).to(tl.float32)
    if VALUE_EPS > 0 or VALUE_SCALE != 1:
        factor = tl.full((ROWS, 1), VALUE_SCALE, tl.float32)
        if VALUE_EPS > 0:
            factor *= tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / VALUE_SIZE + VALUE_EPS)
        a, b = tl.where(is_value, a * factor, a), tl.where(is_value, b * factor, b)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
        a = tl.where(
            is_value, a, a * scale * _pick(is_query, query_norm, key_norm, column, in_half)
        )
        b = tl.where(
            is_value,
            b,
            b * scale * _pick(is_query, query_norm, key_norm, other, in_half),
        )
    if rotary is not None:
        angles = rotary + (token if BY_TOKEN else position) * TURNED + pair
        turns = inside & ~is_value & (pair < TURNED // 2)
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + TURNED // 2, turns, 0.0)
        a, b = a * cos - b * sin, b * cos + a * sin
    if query_scales is not None:
        by_position = tl.load(query_scales + position, is_query & (slot >= 0), 1.0)
        a, b = a * by_position, b * by_position

    query_at = queries + (token * HEADS + head) * SIZE
    tl.store(query_at + column, narrow(a, queries.dtype.element_ty), inside & is_query)
    tl.store(query_at + other, narrow(b, queries.dtype.element_ty), inside & is_query)
    if scales is not None:
        unit = tl.load(scales + head - HEADS, ~is_query, 1.0).broadcast_to(a.shape)
        a, b = tl.div_rn(a, unit), tl.div_rn(b, unit)
    local, is_kept = position // SHARDS, (slot >= 0) & (position % SHARDS == SHARD)
    block = tl.load(table + slot * table_stride + local // BLOCK, is_kept, 0).to(tl.int64)
    entry = ((block * PLANES + head - HEADS) * BLOCK + local % BLOCK) * PITCH
    if VALUE_SIZE < SIZE:  # a value then has no plane of its own
        entry += is_value.to(tl.int32) * (VALUES_AT - KV_HEADS * BLOCK * PITCH)
    store_entries(cache + entry + column, a, is_kept & has_a & ~is_query)
    store_entries(cache + entry + other, b, is_kept & has_b & ~is_query)


@triton.jit
def _pick(
    which: tl.tensor, first: tl.tensor, second: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(which, tl.load(first + column, mask, 0.0), tl.load(second + column, mask, 0.0))
