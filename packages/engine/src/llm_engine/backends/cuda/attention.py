"""Chooses attention's tiles for layers of one shape, and launches its kernels."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels.attention import attend, merge
from llm_engine.backends.cuda.kernels.entries import BlockLayout, converts_fp8
from llm_engine.backends.cuda.kernels.overlap import overlapping
from llm_engine.backends.cuda.kernels.segments import Tiling
from llm_engine.backends.cuda.kernels.work_list import Share, find_spans, list_work
from llm_engine.backends.cuda.tiles import Tile

_SEGMENT = 256
_SEGMENTS_OF_ALL_HEADS = 128  # before they double; so many programs can share a long context
_LATENT_DOUBLING = 32  # sooner, since folding costs it more
_NEVER = 2**14  # segments
_PARTS_SHARE, _FEWEST_PARTS = 2**-7, 16  # of the device's memory
_WGMMA_ROWS, _MANY_ROWS = 64, 2**20
_MERGED_ELEMENTS = 512
_ROOM_FOR_WIDEST = 160 * 2**10  # of shared memory, for turns of 32 keys and values of 512


class _Pass(NamedTuple):
    """One tile, with the work that it takes."""

    tile: Tile
    tiling: Tiling
    lanes: int
    fewest_keys: int


class PagedAttention:
    """Attention for the layers of one shape.

    Decode takes a narrow tile and prefill a wide one. In invariant mode both have 16 rows for each
    warp, and so add up a row alike.
    """

    def __init__(self, backend: CudaBackend, cache: LayerCache) -> None:
        self._backend, shape = backend, cache.shape
        rows = shape.heads // shape.kv_heads
        # Triton does not pipeline 8-bit latents for the narrowest tile, which lays them out twice.
        has_8_bit_latents = shape.latent and cache.blocks.dtype == torch.uint8
        if backend.is_invariant or backend.speculates or has_8_bit_latents:
            rows = max(rows, _WGMMA_ROWS)
        # A wide piece stores more parts, so it must be longer to pay. Narrow ones are small, and
        # several share a multiprocessor.
        self._narrow = self._pass(cache, rows, pieces_each=4, fewest_keys=_SEGMENT // 2)
        self._wide = self._pass(cache, _MANY_ROWS, pieces_each=2, fewest_keys=2 * _SEGMENT)
        tiling = self._wide.tiling
        room = _PARTS_SHARE * (backend.device_memory or 0) / (4 * shape.heads * tiling.size)
        self._room = max(int(room), _FEWEST_PARTS)
        rows = self._room * shape.heads
        if tiling.folds_in_memory:
            rows += 2 * tiling.rows * self._persistent_programs
        self._parts = [
            backend.workspace(f"{name} of {rows} parts", rows, width, torch.float32)
            for name, width in (("sums", tiling.size), ("statistics", 2))
        ]

    def __call__(
        self, out: Tensor, log_sums: Tensor | None, queries: Tensor, batch: Batch, cache: LayerCache
    ) -> None:
        backend, table, bias = self._backend, cache.block_table, cache.position_bias
        is_mixed = len(queries) > len(batch.slots)
        sinks = cache.sinks if cache.shape.shard == 0 else None
        for own in (self._narrow, self._wide) if is_mixed else (self._narrow,):
            tile, tiling = own.tile, own.tiling
            listed = partial(self._list_work, batch, len(queries), own, is_mixed)
            items = backend.of_step(batch, own, listed)
            programs = (len(items) - 1) * tiling.kv_heads
            if tiling.folds_in_memory:
                programs = min(programs, self._persistent_programs)
            common = out, log_sums, cache.scales, sinks, _ahead(batch, tiling), items, *self._parts
            attend[(programs,)](
                *(*common, queries, cache.blocks, table, table.stride(0), bias),
                *(
                    self._room * cache.shape.heads,
                    tiling,
                    0 if bias is None else bias.shape[1] // 2,
                ),
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=255,  # or ptxas may spill a little, to fit one more program
                **overlapping(),
            )
            rows = min(max(_MERGED_ELEMENTS // tiling.columns, 1), tiling.rows)
            merge[(own.lanes * tiling.kv_heads,)](*common, tiling, rows, **overlapping())

    @property
    def _persistent_programs(self) -> int:
        return self._backend.chip.multiprocessors

    def _list_work(self, batch: Batch, tokens: int, own: _Pass, is_mixed: bool) -> Tensor:
        backend, tiling, entries = self._backend, own.tiling, len(batch.slots)
        is_narrow = own is self._narrow
        narrow_rows = self._narrow.tiling.rows if is_mixed else _MANY_ROWS
        most_spans = entries if is_narrow else min(entries, tokens * tiling.group // narrow_rows)
        tiles = (tokens * tiling.group + most_spans * (tiling.rows - 1)) // tiling.rows
        if is_narrow and is_mixed:
            tiles = entries * triton.cdiv(tiling.group, tiling.rows)
        share = Share(int(is_narrow), narrow_rows, own.lanes, own.fewest_keys, self._room)
        spans = backend.of_step(batch, find_spans, partial(find_spans, backend.empty, batch))
        most = tiles + own.lanes
        return list_work(backend.empty, spans, _ahead(batch, tiling), most, share, tiling)

    def _pass(self, cache: LayerCache, rows: int, pieces_each: int, fewest_keys: int) -> _Pass:
        shape, chip, dtype = cache.shape, self._backend.chip, self._backend.query_dtype
        size = shape.value_size
        rest = shape.head_size - size
        columns, rest_columns = (max(triton.next_power_of_2(n), 16) for n in (size, rest))
        kernel = "latent attention" if shape.latent else "attention"
        # From 64 rows, the product with the values is a wgmma from registers.
        kernel = "attention without wgmma" if chip.miscompiles_wgmma else kernel
        kernel = "fp32 attention" if dtype == torch.float32 else kernel
        tile = self._backend.tiles.choose(kernel, rows, columns)
        keys = (
            16 if dtype == torch.float32 else 64 if (shape.latent or shape.head_size) <= 128 else 32
        )
        query_bytes = (columns + rest_columns if rest else columns) * dtype.itemsize
        entry_bytes = query_bytes + (0 if shape.latent else columns * dtype.itemsize)
        if not shape.latent and columns > 256 and chip.shared_memory < _ROOM_FOR_WIDEST:
            keys = 16
        fitting = (chip.shared_memory - tile.tokens * query_bytes) // (keys * entry_bytes)
        doubling = triton.next_power_of_2(max(_SEGMENTS_OF_ALL_HEADS // shape.kv_heads, 8))
        tiling = Tiling(
            kv_heads=shape.kv_heads,
            group=shape.heads // shape.kv_heads,
            size=size,
            rest=rest,
            columns=columns,
            rest_columns=rest_columns,
            block=cache.block_size,
            **BlockLayout.of(shape, cache.block_size)._asdict(),
            shard=shape.shard,
            shards=shape.shards,
            window=shape.window or 0,
            is_chunked=shape.is_chunked,
            sees_ahead=shape.sees_ahead,
            scale=shape.scale * math.log2(math.e),
            soft_cap=shape.soft_cap * math.log2(math.e),
            rows=tile.tokens,
            keys=keys,
            segment=_SEGMENT,
            doubling=_NEVER
            if shape.window
            else min(doubling, _LATENT_DOUBLING if shape.latent else _NEVER),
            folds_in_memory=tile.tokens * columns > 64 * 32 * tile.warps,
            shares_rows=_WGMMA_ROWS <= tile.tokens < 16 * tile.warps,
            converts_fp8=converts_fp8(chip),
        )
        lanes = max(pieces_each * chip.multiprocessors // shape.kv_heads, 2)
        tile = replace(tile, stages=max(2, min(tile.stages, fitting)))
        return _Pass(tile, tiling, lanes, fewest_keys)


def _ahead(batch: Batch, tiling: Tiling) -> Tensor | None:
    return batch.last_seen if tiling.sees_ahead else None
