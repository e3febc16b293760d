"""Loads and saves beside the loop, with a connector whose every move the test controls."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from llm_engine import LLM, SamplingParams
from llm_engine.backends.buffers import Batch
from llm_proto.hashes import block_hashes, request_root, state_hashes
from llm_proto.request import Request
from tests import devices
from tests.models import random_prompts

PROMPTS = [np.int32(prompt) for prompt in random_prompts([150, 97, 64, 130])]


class Manual:
    """A transfer touches its blocks only when it is finished, as late as a real one could."""

    def __init__(self, folder, store, max_tokens=20, **settings):
        self.params = SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True)
        self.engine = LLM(folder, **settings)._engine
        self.pool, self.store = self.engine.scheduler.kv_cache.pool, store
        self.transfers = (
            self.engine.connect(self) if self.engine.scheduler.kv_cache.caching else None
        )
        self.pending, self.outputs, self.is_fast = [], {}, True

    def is_faster(self, blocks, seconds):
        return self.is_fast

    def load(self, span, seconds, trace, done):
        self.pending.append((self._load, span, done))

    def save(self, span, done):
        self.pending.append((self._save, span, done))

    def _count(self, hashes):
        return [*(digest in self.store for digest in hashes), False].index(False)

    def hurry(self):
        pass

    def _load(self, digest, blocks, is_state):
        self.engine.executor.write_blocks(blocks, self.store[digest])

    def _save(self, digest, blocks, is_state):
        data = np.empty(len(blocks) * self.engine.executor.block_bytes, np.uint8)
        if self.engine.executor.read_blocks(blocks, data).all() or is_state:
            self.store[digest] = data

    def finish(self, index=0, most=999):
        move, span, done = self.pending.pop(index)
        if move == self._load:
            most = min(most, self._count(span.hashes))
        for digest, blocks in list(zip(span.hashes, span.blocks, strict=True))[:most]:
            move(digest, blocks, span.is_state)
        done(min(most, len(span.hashes)))

    def with_stored_blocks(self, request):
        kv_cache = self.engine.scheduler.kv_cache
        root = request_root(self.engine.scheduler.fingerprint, request)
        hashes = block_hashes(root, request.tokens[:-1], kv_cache.block_size)
        stored, pieces = self._count(hashes), kv_cache.checkpoint_pieces
        checkpoints = [
            index
            for index, digest in enumerate(hashes[:stored] if kv_cache.groups else hashes, 1)
            if 0 < pieces == self._count(state_hashes(digest, pieces))
        ]
        last = max(checkpoints, default=0)
        return dataclasses.replace(request, stored_blocks=stored, stored_checkpoint=last)

    def add(self, number, prompt, salt=None):
        request = Request(number, prompt, self.params, cache_salt=salt)
        self.engine.add(self.with_stored_blocks(request))

    def step(self):
        for token in self.engine.step() or ():
            self.outputs.setdefault(token.request_id, []).append(token.id)

    def run(self):
        while self.engine.busy or self.pending:
            self.finish() if self.pending else self.step()
        assert self.pool.free == self.pool.size
        return self.outputs


def filled(folder, prompts=PROMPTS, **settings):
    """A store with those prompts, and their outputs."""
    first = Manual(folder, {}, **settings)
    for number, prompt in enumerate(prompts):
        first.add(number, prompt)
    return first.store, first.run()


@pytest.mark.parametrize("backend", ["cpu", "reference", *filter(None, [devices.CUDA])])
def test_loaded_blocks_give_the_same_tokens(tiny, backend):
    settings = {"backend": backend, "batch_invariant": True, "num_gpu_blocks_override": 60}
    settings |= {
        "max_num_seqs": 2,
        "max_num_batched_tokens": 64,
        "max_model_len": 128,
        "max_tokens": 4,
    }
    store, expected = filled(tiny("qwen2-sliding"), [PROMPTS[1][:50]], **settings)
    second = Manual(tiny("qwen2-sliding"), store, **settings)
    second.add(0, PROMPTS[1][:50])
    assert second.run() == expected
    assert (second.transfers.loaded, second.engine.scheduler.stats.tokens) == (48, 2 + 3)


def test_a_load_holds_up_nobody_and_choices_share_it(tiny):
    store, expected = filled(tiny())
    second = Manual(tiny(), store)
    for number in (0, 10):
        second.add(number, PROMPTS[0])
    second.add(1, PROMPTS[1], salt="another")
    while second.engine.busy:
        second.step()
    assert (second.outputs, second.engine.scheduler.stats.waiting) == ({1: expected[1]}, 2)
    assert second.run() == {0: expected[0], 10: expected[0], 1: expected[1]}
    assert second.transfers.loaded == 144


def test_two_loads_that_the_pool_cannot_hold_together_take_turns(tiny):
    store, expected = filled(tiny(), prompts := PROMPTS[::3])
    second = Manual(tiny(), store, num_gpu_blocks_override=12)
    for number, prompt in enumerate(prompts):
        second.add(number, prompt)
    second.step()
    assert len(second.pending) == 1
    assert (second.run(), second.transfers.loaded) == (expected, 144 + 128)


def test_a_request_that_meets_nan_leaves_nothing_in_the_cache_or_the_store(edited):
    folder = edited(family="qwen3")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][300] = np.nan
    save_file(tensors, folder / "model.safetensors")
    worker = Manual(folder, {})
    worker.add(0, np.int32([1] * 20 + [300] + [1] * 40))
    assert worker.run() == {0: [-1]}
    assert (worker.pool.watch(), len(worker.store)) == ({}, 1)  # the block before it is sound


def test_it_computes_what_is_faster_to_compute(tiny):
    store, expected = filled(tiny())
    second = Manual(tiny(), store)
    second.add(9, PROMPTS[3][:5])  # so that steps have been timed
    second.run()
    second.is_fast = False
    second.add(0, PROMPTS[0])
    assert (second.run()[0], second.transfers.loaded) == (expected[0], 0)


def test_another_dtype_finds_nothing(tiny):
    second = Manual(tiny(), filled(tiny())[0], dtype="float32")
    second.add(0, PROMPTS[0])
    second.run()
    assert second.transfers.loaded == 0 < second.transfers.saved


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_blocks_that_are_not_finite_are_never_saved(tiny, value):
    executor = LLM(tiny(), fp32_products=True)._engine.executor
    data = np.full(executor.block_bytes // 2, -65504, np.float16)
    for last, is_finite in ((65504, True), (value, False)):
        data[-1] = last
        executor.write_blocks([3], data.view(np.uint8))
        assert executor.read_blocks([3], np.empty(data.nbytes, np.uint8)) == is_finite


@pytest.mark.parametrize("column", [0, -1], ids=["key", "value"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e6])
def test_nor_is_a_block_of_the_default_cache_with_such_an_entry(tiny, value, column):
    executor = LLM(tiny())._engine.executor
    backend, cache = executor.backend, executor.batch.caches[-1]
    cache.block_table[0, 0], zero = 3, torch.zeros(1, dtype=torch.int32)
    batch = Batch(None, None, None, None, None, zero + 5, zero, None)
    qkv = torch.ones(1, cache.shape.heads * cache.shape.head_size + cache.shape.width)
    for entry, is_finite in ((-65504, True), (value, False)):
        qkv[0, -cache.shape.width :][column] = entry
        backend.rotate_and_store(qkv, batch, cache, None, None)
        backend.synchronize()
        assert executor.read_blocks([3], np.empty(executor.block_bytes, np.uint8)) == is_finite


@pytest.mark.parametrize("seed", range(6))
def test_late_short_and_aborted_transfers_in_a_small_pool_change_nothing(tiny, seed):
    (store, expected), rng = filled(tiny()), random.Random(seed)
    second = Manual(tiny(), store, num_gpu_blocks_override=24, max_num_batched_tokens=48)
    aborted, salts = set(), [None, None, "a", "b"]
    for number in range(40):
        second.add(number, PROMPTS[number % 4], rng.choice(salts))
        for _ in range(rng.randrange(25)):
            second.step()
            if second.pending and rng.random() < 0.15:
                second.finish(rng.randrange(len(second.pending)), rng.choice([999, 999, 3, 0]))
            if second.transfers.held and rng.random() < 0.03:
                aborted.add(victim := min(second.transfers.held).request.id)
                second.engine.abort(victim)
    outputs = second.run()
    assert all(outputs[number] == expected[number % 4] for number in set(range(40)) - aborted)
    assert all([second.transfers.loaded, second.transfers.saved, second.transfers.unsaved])
