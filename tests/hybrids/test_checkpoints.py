"""Where a recurrent state is checkpointed, and that a hit keeps the bits."""

import numpy as np
import pytest

from llm_engine import LLM, SamplingParams
from tests.models import EOS, random_prompts

BLOCK = 16
PARAMS = {"seed": 1, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module", params=["qwen3.5", "mamba"])
def folder(request, tiny):
    return tiny(request.param)


def start(folder, **settings):
    return LLM(folder, threads=1, **{"max_model_len": 256} | settings)


@pytest.fixture(scope="module")
def run(folder):
    """Generates, checks the bits against an engine with no cache, and gives the outputs."""
    plain = start(folder, enable_prefix_caching=False, speculative_config="none")

    def run(llm, prompts, **params):
        params = SamplingParams(**PARAMS | {"max_tokens": 3} | params)
        outputs = llm.generate(prompts, params)
        assert [o.outputs for o in outputs] == [o.outputs for o in plain.generate(prompts, params)]
        return outputs

    return run


def cached(outputs):
    return [output.num_cached_tokens for output in outputs]


def tokens(count, seed):
    return np.random.default_rng(seed).integers(EOS, size=count).tolist()


def checkpoints(llm):
    return sum(group < 0 for group, _ in llm._engine.scheduler.kv_cache.pool.watch())


@pytest.mark.parametrize("drafter", ["none", {"method": "ngram", "adaptive": False}])
def test_a_next_turn_computes_its_new_tokens_and_at_most_two_blocks(folder, run, drafter):
    llm = start(folder, speculative_config=drafter)
    for seed, reply in enumerate([1, 2, 15, 16, 17, 33, 60, 71]):
        prompt = tokens(33 + 5 * seed, seed)
        (first,) = run(llm, [prompt], max_tokens=reply, allowed_token_ids=[5, 6], temperature=0)
        history = prompt + list(first.outputs[0].token_ids)
        # As when a stop string is cut off, or the text is split into other tokens.
        (second,) = run(llm, [history[:-3] + tokens(9, 99)])
        assert len(history) - 2 * BLOCK < second.num_cached_tokens
    assert (sum(llm._engine.scheduler.stats.accepted_tokens) > 0) == (drafter != "none")


def test_a_turn_that_drops_the_reply_resumes_near_the_prompts_end(folder, run):
    llm, prompt = start(folder), tokens(100, 0)
    run(llm, [prompt], max_tokens=120)
    assert checkpoints(llm) == 2  # of the prompt and of the reply
    assert cached(run(llm, [prompt[:-6] + tokens(30, 1)])) == [80]


def test_a_system_prompt_is_hit_from_the_third_conversation_on(folder, run):
    llm, system = start(folder), tokens(130, 0)
    hits = [cached(run(llm, [system + tokens(70, seed)]))[0] for seed in range(1, 5)]
    assert hits == [0, 0, 112, 112]


@pytest.mark.parametrize("budget", [50, None])
def test_prompts_that_come_together_compute_what_they_share_once(folder, run, budget):
    llm, system = start(folder, max_num_batched_tokens=budget), tokens(130, 0)
    prompts = [system + tokens(70, seed) for seed in range(1, 5)]
    assert cached(run(llm, prompts)) == [0, 112, 112, 112]


def test_choices_compute_their_prompt_once(folder, run):
    run(llm := start(folder, speculative_config="none"), [tokens(200, 0)], n=4, max_tokens=1)
    assert llm._engine.scheduler.stats.tokens == 200 + 3 * (200 - 176)


def test_a_long_prompt_has_checkpoints_at_an_interval(tiny):
    llm, prompt = start(tiny("mamba"), max_model_len=2400), tokens(2300, 0)
    params = SamplingParams(max_tokens=1)
    llm.generate([prompt], params)
    assert checkpoints(llm) == 3
    assert cached(llm.generate([prompt[:1500] + tokens(9, 1)], params)) == [1024]


def test_a_preempted_sequence_resumes_from_its_reply(tiny):
    folder, prompts = tiny("lfm2"), random_prompts([20, 21, 22])
    params = SamplingParams(**PARAMS, max_tokens=200)
    expected = start(folder).generate(prompts, params)
    llm = start(folder, speculative_config="none", num_gpu_blocks_override=38)
    outputs, stats = llm.generate(prompts, params), llm._engine.scheduler.stats
    assert [o.outputs for o in outputs] == [o.outputs for o in expected]
    assert stats.preemptions > 0
    assert stats.free_blocks == stats.total_blocks


def test_whatever_the_pool_held_before_changes_nothing(folder, run):
    """A block that was a state's is then KV, and the reverse, and neither is cleared."""
    llm = start(folder, num_gpu_blocks_override=400)
    for number, poison in enumerate([b"\xff\xff", b"\x00\x80", b"\x80\x7f"]):
        llm.reset_prefix_cache()
        llm._engine.executor.backend.synchronize()
        for tensor in llm._engine.executor.kv_pool.tensors:
            tensor.numpy().view(np.uint16)[:] = np.frombuffer(poison, np.uint16)
        prompts = [tokens(70, number), tokens(3, number)]
        run(llm, prompts, max_tokens=40, allowed_token_ids=[5, 6])
        assert cached(run(llm, prompts)) == [48, 0]
