"""The pieces that need no second process."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.groups import Group
from llm_engine.backends.reference import ReferenceBackend
from llm_engine.backends.shared_memory import SharedMemorySegment
from llm_engine.layers.sharding import Shard, as_slice, widened
from llm_engine.models.attention_parts import read_qk_norm, read_sinks
from llm_engine.parallel.config import divide_layers
from llm_engine.parallel.control.shm_ring import RING_BYTES, ShmRingBuffer
from llm_proto.settings import EngineSettings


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


@pytest.mark.parametrize(("tensor", "context"), [(2, 1), (3, 1), (4, 1), (2, 2), (6, 2)])
def test_ranks_that_share_kv_heads_unequally_get_the_whole_layers_norm_and_sinks(tensor, context):
    whole, backend = (
        AttentionShape(12, 2, 4, 1.0),
        ReferenceBackend(EngineSettings(), torch.float32),
    )
    stored = {"q.weight": torch.rand(48), "k.weight": torch.rand(8), "sinks": torch.arange(12.0)}
    queries, keys, ranks = torch.randn(3, 48), torch.randn(3, 8), []

    def vector(name, split):
        return stored[name][as_slice(split.own)]

    def own_columns(heads, queries, keys):
        parts = (queries, heads.queries), (keys, heads.keys)
        return torch.cat([x[:, as_slice(widened(own, 4))] for x, own in parts], dim=1)

    for rank in range(tensor):
        shard = Shard(Group(rank, tensor), Group(rank % context, context))
        weights, heads = (
            SimpleNamespace(shard=shard, backend=backend, vector=vector),
            shard.heads(whole),
        )
        sinks = read_sinks(weights, whole, "sinks").split(heads.counts)
        assert sinks[rank % context].tolist() == list(heads.queries)
        ranks.append((heads, read_qk_norm(weights, whole, ("q", "k"), 0).norm))
    squares = sum(backend.mean_squares(own_columns(h, queries, keys), norm) for h, norm in ranks)
    expected = [
        torch.nn.functional.rms_norm(x, x.shape[1:], stored[name], 0)
        for x, name in ((queries, "q.weight"), (keys, "k.weight"))
    ]
    for heads, norm in ranks:
        backend.joint_norm(got := own_columns(heads, queries, keys), squares, norm)
        torch.testing.assert_close(got, own_columns(heads, *expected))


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
