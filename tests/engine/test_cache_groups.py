"""Cache specs, their managers and their layout, against truths worked out token by token."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llm_engine import SamplingParams
from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.registry import create_backend
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.kv_pool import KVPool
from llm_engine.layers.attention_cache import AttentionCache
from llm_engine.scheduling.cache.block_pool import NULL_BLOCK, BlockPool
from llm_engine.scheduling.cache.manager import KVCacheManager
from llm_engine.scheduling.cache.specs import (
    ChunkedAttentionSpec,
    FullAttentionSpec,
    SlidingWindowSpec,
)
from llm_engine.scheduling.sequence import Sequence
from llm_proto.request import Request
from llm_proto.settings import EngineSettings

SIZE = 4  # tokens in a block
WINDOWS = [(None,), (1,), (4,), (5,), (None, 6), (6, None), (3, 9), (9, 3), (None, 2, 5, 13)]


class Chunk(int):
    """A window that does not slide."""


WINDOWS += [(Chunk(8),), (None, Chunk(10)), (Chunk(6), 6)]


def spec_of(window):
    if isinstance(window, Chunk):
        return ChunkedAttentionSpec(8, window=window)
    return FullAttentionSpec(8) if window is None else SlidingWindowSpec(8, window=window)


def sequence_of(length):
    request = Request(0, np.arange(length, dtype=np.int32), SamplingParams())
    return Sequence(request, request.prompt, length + 1, (0, 0), [b"root"], 0.0, 0)


def seen_from(position, window):
    """The blocks of the earlier tokens that the token at this position attends to."""
    if isinstance(window, Chunk):
        return {key // SIZE for key in range(position) if key // window == position // window}
    return {key // SIZE for key in range(position) if window is None or position - key < window}


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_a_hit_is_the_longest_prefix_after_which_every_group_has_all_that_it_reads(windows):
    rng, lengths = random.Random(0), set()
    for _ in range(150):
        pool, sequence = BlockPool(200, 200), sequence_of(length := rng.randint(1, 41))
        kv_cache = KVCacheManager(pool, [*map(spec_of, windows)], SIZE, caching=True)
        hashes, cached = kv_cache.hashes(sequence_of(length), 0, length // SIZE), {}
        for group, index in itertools.product(range(len(windows)), range(len(hashes))):
            if rng.random() < 0.8:
                cached[group, index] = pool.allocate()
                pool.publish(cached[group, index], (group, hashes[index]))
        kv_cache.release([list(cached.values())])

        def read_from(position):
            return {(g, i) for g, window in enumerate(windows) for i in seen_from(position, window)}

        hit = max(p for p in range(0, length, SIZE) if read_from(p) <= cached.keys())
        assert kv_cache.cached_tokens(sequence) == kv_cache.reserve(sequence) == hit
        for group, table in enumerate(sequence.blocks):
            assert len(table) == len(range(0, length, SIZE))
            assert table[: hit // SIZE] == [
                cached[group, index] if (group, index) in read_from(hit) else NULL_BLOCK
                for index in range(hit // SIZE)
            ]
        held = [block for table in sequence.blocks for block in table if block != NULL_BLOCK]
        assert len(set(held)) == len(held) == pool.size - pool.free
        kv_cache.release(sequence.blocks)
        assert pool.free == pool.size
        lengths.add(hit // SIZE)
    assert lengths >= set(range(6))


@pytest.mark.parametrize("window", [None, 1, 2, 4, 5, 9, Chunk(8), Chunk(10)])
def test_only_blocks_that_no_later_token_reads_are_freed(window):
    manager = spec_of(window).manager(BlockPool(1, 1), 0, SIZE)
    firsts = [min(seen_from(position, window) | {position // SIZE}) for position in range(30)]
    assert manager.first_needed(np.arange(30)).tolist() == firsts
    assert manager.frees_behind == any(firsts)


def test_blocks_behind_a_window_stay_cached_and_null_blocks_are_never_offered():
    kv_cache = KVCacheManager(pool := BlockPool(10, 10), [spec_of(None), spec_of(5)], SIZE, True)
    kv_cache.reserve(sequence := sequence_of(17))
    kv_cache.publish(sequence, sequence.tokens, 0, 1, step=1)
    first = sequence.blocks[1][0]
    for _ in range(2):  # the second time there is nothing left to free
        kv_cache.free_behind(sequence, 1, 0, 2)
    kv_cache.publish(sequence, sequence.tokens, 1, 4, step=2)
    found = list(pool.find(1, kv_cache.hashes(sequence, 0, 4)))
    assert (found, pool.free) == ([first, NULL_BLOCK, *sequence.blocks[1][2:4]], 2)
    hits = [kv_cache.cached_tokens(sequence_of(length)) for length in (5, 9, 13, 17)]
    assert hits == [4, 4, 12, 16]


def test_growth_takes_a_block_for_every_group_or_none():
    kv_cache = KVCacheManager(pool := BlockPool(5, 5), [spec_of(None), spec_of(5)], SIZE, True)
    kv_cache.reserve(sequence := sequence_of(SIZE))
    new = kv_cache.grow(sequence, 7, 2 * SIZE)
    assert new == [(group, 7, 1, table[1]) for group, table in enumerate(sequence.blocks)]
    assert kv_cache.grow(sequence, 7, 3 * SIZE) is None
    assert (pool.free, [*map(len, sequence.blocks)]) == (1, [2, 2])


@pytest.mark.parametrize(("full", "sliding"), [(12, 36), (5, 39), (10, 52), (0, 8)])
def test_a_long_sequence_pays_for_little_more_than_its_full_layers_even_with_a_head(full, sliding):
    caches = [SimpleNamespace(spec=spec_of(window)) for window in [None] * full + [5] * sliding]
    layout = KVLayout.of(SimpleNamespace(caches=caches, states=[], input_encoder=None), SIZE)
    layout.add_drafter(caches[-1:], is_stored=True)
    kept = layout.specs.count(spec_of(None))
    assert layout.specs[0] == spec_of(None)
    assert not full or kept * layout.depth <= full * 9 / 8


@pytest.mark.parametrize("kv_heads", [[2] * 4, [6, 3, 2, 3, 2, 2], [4, 1, 1, 1, 1, 1], [2, 3]])
def test_caches_of_any_widths_never_overlap_and_leave_the_pool_with_their_blocks(kv_heads):
    backend = create_backend(EngineSettings(backend="reference", max_num_seqs=1), torch.float32)
    shapes = [AttentionShape(12, n, 2, 1.0, 5 if i % 3 else None) for i, n in enumerate(kv_heads)]
    caches = [AttentionCache(backend, shape) for shape in shapes]
    layout = KVLayout.of(SimpleNamespace(caches=caches, states=[], input_encoder=None), SIZE)
    blocks = layout.blocks_for(3 * SIZE)
    assert [layout.tokens_in(blocks), layout.tokens_in(blocks - 1)] == [3 * SIZE, 2 * SIZE]
    places = itertools.product(range(len(layout.specs)), [0], range(3))
    order = random.Random(0).sample(range(blocks), blocks)
    tables = np.array([(*place, block) for place, block in zip(places, order, strict=True)])
    ours, theirs = pools = [KVPool(backend, layout, blocks, 3 * SIZE) for _ in range(2)]
    for pool in pools:
        pool.map_blocks(tables)
    written = [torch.rand(3, SIZE * shape.width) for shape in shapes]
    for cache, values in zip(ours.caches, written, strict=True):
        cache.blocks[cache.block_table[0]] = values
    data = np.empty(blocks * ours.block_bytes, np.uint8)
    assert ours.read_blocks(order, data).all()
    theirs.write_blocks(order, data)
    for cache, values in zip(theirs.caches, written, strict=True):
        assert torch.equal(cache.blocks[cache.block_table[0]], values)
