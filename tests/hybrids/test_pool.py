"""States and KV share one pool: its accounts, its waste, and what never reaches a KV store."""

import os

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import load_file, save_file

from llm_engine import LLM, SamplingParams
from llm_engine.backends.host import lazy_zeros
from llm_engine.scheduling.cache.block_pool import BlockPool
from llm_proto.errors import SetupError
from tests.engine.mtp_heads import save_with_head
from tests.engine.test_transfers import Manual, filled
from tests.models import random_prompts

(PROMPT,) = map(np.int32, random_prompts([150]))


def test_a_run_is_cached_and_evicted_as_one():
    pool = BlockPool(10, 10)
    run = pool.allocate_run(6)
    blocks = pool.run_of(run)
    assert (len(set(blocks)), pool.free) == (6, 4)
    pool.publish(run, (-1, b"a"))
    pool.release(run)
    assert pool.free == 10
    pool.share(run)
    assert pool.free == 4
    pool.release(run)
    singles = [pool.allocate() for _ in range(5)]
    assert (list(pool.find(-1, [b"a"])), pool.free) == ([-1], 5)
    assert sorted(singles + pool.run_of(pool.allocate_run(5))) == list(range(10))


def test_a_block_that_is_computed_again_takes_the_place_of_its_idle_twin():
    pool = BlockPool(2, 2)
    pool.publish(old := pool.allocate(), (0, b"a"))
    pool.release(old)
    pool.publish(new := pool.allocate(), (0, b"a"))
    assert (pool.allocate(), list(pool.find(0, [b"a"]))) == (old, [new])


@pytest.mark.parametrize("family", ["qwen3.5", "mamba2"])
def test_a_state_wastes_less_than_one_block(tiny, tmp_path, family):
    """The pages that an MTP head adds to every block are a state's too."""
    folder = save_with_head(tiny(family), tmp_path / "m") if family == "qwen3.5" else tiny(family)
    engine = LLM(folder)._engine
    runner, spec = engine.executor, engine.scheduler.kv_cache.checkpoints.spec
    needed = runner.batch.states[0].log_offset * 4
    assert bool(runner.kv_pool.draft_caches) == (family == "qwen3.5")
    assert (spec.checkpoint - 1) * runner.block_bytes < needed
    assert needed <= spec.checkpoint * runner.block_bytes


def test_a_pool_too_small_for_one_state_is_refused(tiny):
    with pytest.raises(SetupError, match="would hold 0 tokens, and needs"):
        LLM(tiny("mamba2"), num_gpu_blocks_override=3)


@pytest.mark.parametrize("family", ["qwen3.5", "mamba2"])
def test_half_a_checkpoint_is_a_miss(tiny, family):
    store, expected = filled(tiny(family), [PROMPT])
    for most, cached in [(-1, 0), (0, 144)]:
        second = Manual(tiny(family), store.copy())
        second.add(0, PROMPT)
        second.step()
        second.finish(most=len(second.pending[0][1].hashes) + most)
        assert second.run() == expected
        assert second.transfers.loaded == cached
        assert second.engine.scheduler.stats.tokens >= len(PROMPT) - cached


def test_a_state_that_is_not_finite_is_neither_hit_nor_stored(edited):
    folder = edited(family="mamba2")
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name in (name for name in tensors if "embeddings" in name):
            tensors[name][PROMPT[5]] = np.nan
        save_file(tensors, file)
    worker = Manual(folder, {})
    worker.params = SamplingParams(max_tokens=5)
    worker.add(0, PROMPT)
    assert worker.run() == {0: [-1]}
    assert (worker.store, worker.pool.watch()) == ({}, {})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_with_several_untouched_pools_can_fork():
    size = psutil.virtual_memory().total // 2
    pools = [lazy_zeros(size, dtype=torch.uint8) for _ in range(4)]
    if not (child := os.fork()):
        os._exit(len(pools))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
