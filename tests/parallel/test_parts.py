"""The pieces that need no second process."""

import itertools

import numpy as np
import pytest

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.groups import Group
from llm_engine.backends.shared_memory import SharedMemorySegment
from llm_engine.layers.sharding import Shard
from llm_engine.parallel.config import divide_layers
from llm_engine.parallel.control.shm_ring import RING_BYTES, ShmRingBuffer


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (64, 8), (28, 4), (128, 1)])
@pytest.mark.parametrize(("tensor", "context"), [(2, 1), (3, 1), (5, 1), (8, 1), (2, 2), (6, 3)])
def test_each_query_head_is_on_one_rank_with_its_kv_head(heads, kv_heads, tensor, context):
    whole = AttentionShape(heads, kv_heads, 16, 1.0)
    shards = [Shard(Group(r, tensor), Group(r % context, context)) for r in range(tensor)]
    parts = [shard.heads(whole) for shard in shards]
    assert [head for part in parts for head in part.queries] == list(range(heads))
    for part in parts:
        assert part.queries
        assert all(head // (heads // kv_heads) in part.keys for head in part.queries)
        assert part.shape.heads == sum(part.counts)
        assert part.shape.heads % part.shape.kv_heads == 0


def test_the_last_stage_has_fewer_layers_for_its_head():
    assert divide_layers([10] * 32, 40, 2) == [range(18), range(18, 32)]
    assert divide_layers([10] * 3, 900, 3) == [range(1), range(1, 2), range(2, 3)]


def test_the_ring_never_overwrites_what_a_slow_rank_has_yet_to_read():
    segment, place = SharedMemorySegment.create(RING_BYTES)
    writer, reader = ShmRingBuffer(segment), ShmRingBuffer(SharedMemorySegment.attach(place))
    unread, refused = [], 0
    random = np.random.default_rng(0)
    for number in itertools.islice(itertools.cycle(range(251)), 300):
        data = bytes([number]) * int(random.integers(1, 2**21))
        if (where := writer.write(data, [1])) is None:
            refused += 1
        else:
            unread.append((where, data))
        while unread and random.random() < 0.45:
            where, data = unread.pop(0)
            assert reader.read(where, 1) == data
    assert 0 < refused < 200
    assert SharedMemorySegment.attach((*place[:2], bytes(16))) is None
