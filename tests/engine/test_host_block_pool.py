"""A prefix cache in host memory follows what is free, and its pages come and go."""

import contextlib
import ctypes
import mmap
import queue
import random
import resource
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from llm_engine import LLM, SamplingParams
from llm_engine.backends import host
from llm_engine.execution.host_block_pool import HostBlockPool
from llm_engine.scheduling.cache.block_pool import NULL_BLOCK
from llm_engine.worker.loop import EngineLoop
from tests.engine.test_transfers import Manual
from tests.models import random_prompts
from tests.servers import PATIENCE

pytestmark = pytest.mark.skipif(not host.CAN_ADVISE, reason="only Linux takes the advice")

PAGE = mmap.PAGESIZE
PARAMS = SamplingParams(seed=1, max_tokens=4, ignore_eos=True, logprobs=1)


def resident(tensors):
    """The bytes of these tensors that the kernel says are in memory."""
    pages = 0
    for tensor in tensors:
        flags = np.zeros(-(-tensor.nbytes // PAGE), np.uint8)
        start, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        assert not ctypes.CDLL(None).mincore(start, size, ctypes.c_void_p(flags.ctypes.data))
        pages += int((flags & 1).sum())
    return pages * PAGE


class Machine:
    """A host of `size` bytes, whose free memory goes down as its pools' pages become resident."""

    def __init__(self, monkeypatch, size):
        self.size, self.tensors, self.looks = size, [], 0
        monkeypatch.setattr(host, "free_physical_memory", self.free)

    def free(self, root=None):
        self.looks += 1
        return max(self.size - resident(self.tensors), 0)


class Cache:
    """A pool whose blocks hold the number that they are published under."""

    def __init__(self, machine, blocks=1000, page=PAGE, ranks=1, limit=None):
        self.tensors = [host.lazy_zeros(blocks, page, dtype=torch.uint8) for _ in range(2)]
        self.rows = [tensor.numpy().view(np.int32) for tensor in self.tensors]
        self.pool, self.count = HostBlockPool(self.tensors, ranks, limit), 0
        machine.tensors += self.tensors

    def add(self, count=1):
        for _ in range(count):
            block, self.count = self.pool.allocate(), self.count + 1
            for rows in self.rows:
                rows[block] = self.count
            self.pool.publish(block, (0, b"%d" % self.count))
            self.pool.release(block)

    def kept(self):
        """The blocks by their numbers. Each must be whole."""
        numbers = range(1, self.count + 1)
        found = zip(numbers, self.pool.find(0, [b"%d" % n for n in numbers]), strict=True)
        kept = {number: block for number, block in found if block != NULL_BLOCK}
        assert all((rows[block] == n).all() for n, block in kept.items() for rows in self.rows)
        return kept


BLOCK = 2 * PAGE  # of a `Cache`


@pytest.mark.parametrize("engines", [1, 2, 7])
def test_engines_that_each_saw_all_the_memory_leave_a_share_of_it(monkeypatch, engines):
    machine = Machine(monkeypatch, 1600 * BLOCK)
    caches = [Cache(machine, blocks=800) for _ in range(engines)]
    for _ in range(1500):
        for cache in caches:
            cache.add()
    assert machine.looks < 1500 * engines / 40
    share = 1600 / (engines + 1)
    assert machine.free() / BLOCK > 0.7 * share
    assert all(0.7 * share < len(cache.kept()) < 1.3 * share for cache in caches)


@pytest.mark.parametrize("page", [PAGE, 3 * PAGE + 384])
def test_memory_goes_back_when_another_program_takes_it(monkeypatch, page):
    machine = Machine(monkeypatch, 2000 * 2 * page)
    (cache := Cache(machine, page=page)).add(1000)
    used = dict(random.Random(0).sample(sorted(cache.kept().items()), 100))
    for block in used.values():
        cache.pool.share(block)
    for block in list(used.values())[:50]:  # these are now the most recently used
        cache.pool.release(block)
    machine.size -= 400 * 2 * page
    cache.pool.follow_free_memory()
    assert len(cache.kept()) == 1000  # or every swing would cost faults and prefixes
    machine.size -= 550 * 2 * page
    cache.pool.follow_free_memory()
    assert len(kept := cache.kept()) == pytest.approx(50 + 500, abs=1)
    assert {*used, 1000} <= kept.keys()
    assert 400 < machine.free() / (2 * page) <= 500
    assert cache.pool.free == 1000 - 50
    machine.size *= 2
    cache.add(1000)
    assert len(cache.kept()) == 1000


@pytest.mark.parametrize(("settings", "kept"), [({"ranks": 2}, 400), ({"limit": 99 * BLOCK}, 100)])
def test_a_fixed_limit_and_several_ranks_keep_what_they_have(monkeypatch, settings, kept):
    machine = Machine(monkeypatch, 1200 * BLOCK)
    (cache := Cache(machine, **settings)).add(1000)
    assert kept * 0.95 < len(before := cache.kept()) < kept * 1.05
    machine.size = 0
    cache.add(1000)
    assert len(cache.kept()) == len(before)


def test_a_failed_look_keeps_the_last_limit(monkeypatch):
    (cache := Cache(Machine(monkeypatch, 200 * BLOCK))).add()
    monkeypatch.setattr(host, "free_physical_memory", Path("/").read_text)
    cache.add(500)
    assert len(cache.kept()) == 101


def test_a_limit_on_addresses_does_not_count_against_a_pool_that_has_its_own(monkeypatch):
    most = psutil.Process().memory_info().vms
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (most // 100, most))
    assert host.free_host_memory() == 0 < host.free_physical_memory()


def test_prefaulted_blocks_are_used_first_and_count_towards_the_limit(monkeypatch):
    cache = Cache(Machine(monkeypatch, 0), page=3 * PAGE + 384, limit=300 * (6 * PAGE + 768))
    cache.add(7)
    for wanted, empty in ((200, 200), (999, 100 - 7)):
        while cache.pool.prefault(wanted):
            pass
        before = resident(cache.tensors)
        cache.kept()
        cache.add(empty)
        assert resident(cache.tensors) == before
    assert len(cache.kept()) == len(cache.pool.holders) == 300


def turn(llm, prompt):
    (reply,) = llm.generate({"prompt_token_ids": prompt}, PARAMS, use_tqdm=False)
    return reply.num_cached_tokens, reply.outputs[0]


def test_long_conversations_do_not_evict_each_other_unless_memory_is_short(tiny, monkeypatch):
    llm, prompts = LLM(tiny()), random_prompts([1000] * 8)
    weights = sum(file.stat().st_size for file in tiny().glob("*.safetensors"))
    tensors = llm._engine.executor.kv_pool.tensors
    _, replies = zip(*(turn(llm, prompt) for prompt in prompts), strict=True)
    before = resident(tensors)
    assert before > 2 * weights
    assert [turn(llm, prompt) for prompt in prompts] == [(992, reply) for reply in replies]
    Machine(monkeypatch, before).tensors = tensors
    llm._engine.scheduler.kv_cache.pool.follow_free_memory()
    assert resident(tensors) < 0.6 * before
    assert [turn(llm, prompts[i]) for i in (7, 0)] == [(992, replies[7]), (0, replies[0])]


def test_the_flag_sets_the_limit(tiny):
    llm, prompts = LLM(tiny(), prefix_cache_memory_bytes=2**12), random_prompts([500] * 2)
    assert [turn(llm, prompt)[0] < 100 for prompt in prompts * 2] == [True] * 4


@contextlib.contextmanager
def sleeping_loop(engine):
    """Gives a function that has the loop tend its memory, and waits for that."""
    loop, tended = EngineLoop(engine, 9), queue.Queue()
    tend = loop._tend_memory
    loop._tend_memory = lambda pool: tended.put(tend(pool))

    def run():
        with contextlib.suppress(SystemExit):
            loop.run(print, print)

    (thread := threading.Thread(target=run, daemon=True)).start()
    yield lambda: (loop.tend_memory(), tended.get(timeout=PATIENCE))
    loop.post(sys.exit)
    thread.join()


def test_an_idle_worker_with_a_store_prepares_for_a_load_and_gives_memory_back(tiny, monkeypatch):
    machine = Machine(monkeypatch, 2**30)
    for engine, blocks in ((LLM(tiny())._engine, 0), (Manual(tiny(), {}).engine, 1024 // 16)):
        machine.size, machine.tensors = 2**30, engine.executor.kv_pool.tensors
        with sleeping_loop(engine) as tend:
            tend()
            size = resident(machine.tensors)
            assert size == pytest.approx(blocks * engine.executor.block_bytes, abs=4 * PAGE)
            machine.size = 0
            tend()
            assert resident(machine.tensors) <= size / 2 + 4 * PAGE
