"""How attention's work is shared among programs, and that no way of sharing it changes a bit."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from llm_engine.backends.buffers import AttentionShape, LayerCache
from tests.cuda.steps import Sequence, Step, batch_of, h100
from tests.devices import ON_GPU

LLAMA_8B = AttentionShape(32, 8, 128, 0.09)
ONE_KV_HEAD = AttentionShape(4, 1, 128, 0.09)
V2_LITE = AttentionShape(16, 1, 576, 0.07, latent=512)
modes = pytest.mark.parametrize("invariant", [False, True])


class Work(NamedTuple):
    slot: int
    tokens: int
    low: int
    high: int
    pieces: int


def work_of(backend, shape, sequences):
    """The items that have keys. Each is a program for each KV head."""
    from llm_engine.backends.cuda.attention import PagedAttention

    batch, found = batch_of(backend, sequences), []
    cache = LayerCache(shape, 16, backend.allocate_kv(shape, 1, 16), None)
    with mock.patch.object(backend, "workspace"):  # listing does not touch the parts
        paged = PagedAttention(backend, cache)
    tokens = len(batch.positions)
    is_mixed = tokens > len(batch.slots)
    for own in (paged._narrow, paged._wide)[: 1 + is_mixed]:
        (count, *_), *items = paged._list_work(batch, tokens, own, is_mixed).tolist()
        assert count <= len(items)
        found += [Work(*(item[i] for i in (0, 3, 9, 10, 12))) for item in items[:count]]
    return [work for work in found if work.low < work.high]


@modes
@pytest.mark.parametrize(
    ("shape", "lengths"),
    [(LLAMA_8B, [32768]), (LLAMA_8B, [256] * 31 + [32768]), (ONE_KV_HEAD, [32768])],
)
def test_no_program_reads_more_than_twice_an_even_share(invariant, shape, lengths):
    backend = h100(batch_invariant=invariant)
    work = work_of(backend, shape, [Sequence(1, length) for length in lengths])
    sizes = [each.high - each.low for each in work]
    assert sum(sizes) == sum(lengths)
    assert max(sizes) <= max(2 * sum(sizes) * shape.kv_heads / backend.chip.multiprocessors, 256)


@modes
@pytest.mark.parametrize(
    ("shape", "sequence", "programs"),
    [(LLAMA_8B, Sequence(32, 32768 + 32), 132), (V2_LITE, Sequence(1, 8192), 32)],
)
def test_one_long_context_has_many_programs(invariant, shape, sequence, programs):
    work = work_of(h100(batch_invariant=invariant), shape, [sequence])
    assert len(work) * shape.kv_heads >= programs


@pytest.mark.parametrize(
    ("shape", "sequences"),
    [
        (LLAMA_8B, [Sequence(128, 2**17)]),
        (AttentionShape(8, 1, 128, 0.09), [Sequence(256, 2**17)]),
        (AttentionShape(8, 1, 128, 0.09), [Sequence(512, 2**15)]),
        (AttentionShape(128, 1, 576, 0.07, latent=512), [Sequence(1, 2**16)] * 8),
        (AttentionShape(128, 1, 576, 0.07, latent=512), [Sequence(1, 2**17, drafts=3)] * 2),
    ],
)
def test_the_room_for_parts_holds_the_turns_of_long_conversations(shape, sequences):
    assert all(each.pieces > 1 for each in work_of(h100(), shape, sequences))


def test_a_step_that_fills_the_device_is_not_split():
    sequences = [Sequence(1, 1000)] * 200 + [Sequence(2048, 2048)]
    assert {each.pieces for each in work_of(h100(), LLAMA_8B, sequences)} == {1}


def test_drafts_read_their_context_once_with_their_sequence():
    sequences = [Sequence(1, 900, drafts=4), Sequence(1, 70), Sequence(1, 300, drafts=2)]
    work = work_of(h100(speculative_config="ngram"), LLAMA_8B, sequences)
    assert sum(each.high - each.low for each in work) == 904 + 70 + 302
    assert {(each.slot, each.tokens) for each in work} == {(0, 5), (1, 1), (2, 3)}


def test_a_window_that_reaches_both_ways_gives_the_same_bits_split(monkeypatch):
    from llm_engine.backends.cuda import attention

    monkeypatch.setattr(attention, "_SEGMENT", 64)
    shape, results = AttentionShape(1, 1, 16, 0.3, window=150), []
    for parts in 256, 1:
        monkeypatch.setattr(attention, "_FEWEST_PARTS", parts)
        torch.manual_seed(0)
        step = Step(h100(torch.float16, batch_invariant=True), shape, [Sequence(1, 400)])
        step.backend.device_memory, counts = 1, step.batch.positions + 1
        step.batch = dataclasses.replace(step.batch, positions=counts // 2, key_counts=counts)
        results.append(step.run())
        (items,) = (t for t in step.backend._step[1].values() if t.shape[1] == 16)
        assert (items[0, 1] > 0) == (parts > 1)
    assert torch.equal(*results)


def test_self_attention_and_cross_attention_each_list_their_work_once():
    from llm_engine.backends.cuda import attention

    step = Step(h100(), AttentionShape(1, 1, 16, 0.3), [Sequence(1, 20)])
    own, results = dataclasses.replace(step.batch, encoder_lengths=step.batch.positions // 2), []
    with mock.patch.object(attention, "list_work", wraps=attention.list_work) as listed:
        for is_cross in False, True, False, True:
            crossed = dataclasses.replace(own, key_counts=own.encoder_lengths)
            step.batch = crossed if is_cross else own
            results.append(step.run())
    assert listed.call_count == 2
    assert torch.equal(torch.cat(results[:2]), torch.cat(results[2:]))
    assert not torch.equal(*results[:2])


def test_splits_stop_where_the_room_for_their_parts_does():
    backend = h100()
    backend.device_memory = 2**27  # 64 parts; the first context needs more, and the others 24
    work = work_of(backend, LLAMA_8B, [Sequence(1, 2**17 + 1)] + [Sequence(1, 8192)] * 3)
    assert {each.slot for each in work if each.pieces > 1} == {1, 2}


@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(3, 1, 32, 0.2),
        AttentionShape(4, 2, 16, 0.3, window=600),
        AttentionShape(5, 1, 400 + 16, 0.05, latent=400),
        AttentionShape(
            3, 1, 48, 0.2, 700, v_head_size=32, soft_cap=2, is_chunked=True, sees_ahead=True
        ),
    ],
)
def test_splitting_changes_no_bit(shape, monkeypatch):
    """With segments that double early, and drafts on both sides of a boundary."""
    from llm_engine.backends.cuda import attention

    monkeypatch.setattr(attention, "_SEGMENT", 64)
    monkeypatch.setattr(attention, "_SEGMENTS_OF_ALL_HEADS", 8)
    sequences = [Sequence(1, 1150, drafts=3), Sequence(45, 660), Sequence(1, 9)]
    backend = h100(torch.float16, batch_invariant=True)
    if not ON_GPU:
        backend._driver.chip = dataclasses.replace(backend.chip, multiprocessors=12)
        backend.device_memory = 2**30
    assert {each.slot for each in work_of(backend, shape, sequences) if each.pieces > 1} == {0, 1}
    step = Step(backend, shape, sequences)
    if not shape.is_plain:  # with sinks, and a picture that spans a boundary
        ahead = (step.batch.token_slots == 1) * 650
        step.batch = dataclasses.replace(step.batch, last_seen=ahead.int())
        step.cache = dataclasses.replace(step.cache, sinks=torch.full((3,), 5.0).to(backend.device))
    split = step.run()
    assert step.error(split) < 1e-3 if shape.is_plain else split.isfinite().all()

    step.backend = h100(torch.float16, batch_invariant=True)
    step.backend._driver.chip = backend.chip
    step.backend.device_memory = 1
    monkeypatch.setattr(attention, "_FEWEST_PARTS", 1)
    assert {each.pieces for each in work_of(step.backend, shape, sequences)} == {1}
    assert torch.equal(step.run(), split)
