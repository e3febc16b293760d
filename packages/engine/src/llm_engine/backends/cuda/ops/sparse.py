"""Launches the Triton kernels of sparse attention."""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, Latent, LayerCache
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.entries import converts_fp8
from llm_engine.backends.cuda.kernels.indexer import (
    IndexerTiling,
    score_positions,
    select_positions,
    store_index_keys,
)
from llm_engine.backends.cuda.kernels.sparse import SparseTiling, attend_chosen, merge_chosen
from llm_engine.backends.cuda.ops.latent import stored
from llm_engine.backends.ops import sparse as ops

_SCORES_SHARE = 2**-7  # of the device's memory; the tokens of a larger step take turns in it
_SCORING_PROGRAMS = 8  # for each multiprocessor
_SELECTED, _SELECTED_BY_A_WARP = 8192, 512  # scores in a turn
_HEADS, _SEGMENT = 16, 256


@ops.choose_positions.register("cuda")
def choose_positions(
    backend: CudaBackend,
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
    indexing: ops.Indexing,
) -> Tensor:
    chip, table, tokens = backend.chip, cache.block_table, len(queries)
    is_fp32, heads = backend.query_dtype == torch.float32, weights.shape[1]
    tiling = IndexerTiling(
        count=indexing.count,
        heads=heads,
        size=indexing.key_size,
        rows=_padded(heads),
        columns=_padded(indexing.key_size),
        turned=rotary.shape[1],
        is_interleaved=indexing.is_interleaved,
        block=cache.block_size,
        block_stride=cache.blocks.stride(0),
        # From 64 keys the product is a wgmma, which takes 8-bit keys from registers.
        keys=32 if is_fp32 or chip.miscompiles_wgmma else 64,
        stages=3 if is_fp32 else 5,  # half of them are for the table's loads
        converts_fp8=converts_fp8(chip),
    )
    places = batch.token_slots, batch.positions
    paged = indexing.keys_in(cache), table, *places, rotary, table.stride(0)
    store_index_keys[(tokens,)](keys, *paged, keys.stride(0), tiling, num_warps=1, **EXACT)

    longest = table.shape[1] * cache.block_size
    room = max(int(_SCORES_SHARE * (backend.device_memory or 0) / (4 * longest)), 1)
    scores = backend.empty(min(tokens, room), longest, dtype=torch.int32)
    chosen = backend.empty(tokens, indexing.count, dtype=torch.int32)
    for first in range(0, tokens, room):
        rows = min(room, tokens - first)
        sharers = triton.cdiv(_SCORING_PROGRAMS * chip.multiprocessors, rows)
        score_positions[rows, min(sharers, triton.cdiv(longest, tiling.keys))](
            *(scores, queries, weights, *paged, longest, first),
            *((queries.stride(0), weights.stride(0)), tl.float32 if is_fp32 else tl.float16),
            tiling,
            **EXACT,
        )
        tile = min(_SELECTED, _padded(max(longest, _SELECTED_BY_A_WARP)))
        select_positions[(rows,)](
            chosen,
            scores,
            *places,
            longest,
            first,
            indexing.count,
            tile,
            num_warps=tile // _SELECTED_BY_A_WARP,
        )
    return chosen


@ops.sparse_latent_attention.register("cuda")
def sparse_latent_attention(
    backend: CudaBackend,
    queries: Latent,
    keys: Latent,
    batch: Batch,
    cache: LayerCache,
    rotary: Tensor,
    chosen: Tensor,
) -> Tensor:
    joined = stored(backend, queries, keys, batch, cache, rotary)
    shape, table, (tokens, count) = cache.shape, cache.block_table, chosen.shape
    is_fp32 = backend.query_dtype == torch.float32
    tiling = SparseTiling(
        count=count,
        heads=shape.heads,
        size=shape.latent,
        rest=rotary.shape[1],
        columns=_padded(shape.latent),
        rest_columns=_padded(rotary.shape[1]),
        block=cache.block_size,
        scale=shape.scale * math.log2(math.e),
        rows=_HEADS,
        keys=16 if is_fp32 else 32,
        segment=_SEGMENT,
        segments=triton.cdiv(count, _SEGMENT),
        stages=1 if is_fp32 else 7,  # two for each load: the position, its block, its entry
        converts_fp8=converts_fp8(backend.chip),
    )
    tiles = tokens * triton.cdiv(shape.heads, _HEADS)
    sharers = tiling.segments if tiles < backend.chip.multiprocessors else 1
    parts = tokens * sharers * shape.heads if sharers > 1 else 1
    out = backend.empty(tokens, shape.heads * shape.latent, dtype=backend.dtype)
    sums, statistics = (backend.empty(parts, n, dtype=torch.float32) for n in (shape.latent, 2))
    common = out, sums, statistics, batch.token_slots, batch.positions
    attend_chosen[tiles, sharers](
        *(*common, joined, chosen, cache.blocks, table, table.stride(0), tiling),
        num_warps=8,
        maxnreg=255,
        **EXACT,
    )
    if sharers > 1:
        merge_chosen[(tokens * shape.heads,)](*common, replace(tiling, rows=1), **EXACT)
    return out


def _padded(size: int) -> int:
    return int(max(triton.next_power_of_2(size), 16))
