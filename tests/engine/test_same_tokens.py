"""The promise: tokens and logprobs depend, bit for bit, on the request and its seed alone."""

import functools
import itertools

import pytest

from llm_engine import LLM, SamplingParams
from tests.models import SMOL, random_prompts

COMMON = {"max_tokens": 24, "ignore_eos": True, "logprobs": 3}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(seed=1, **COMMON),
    SamplingParams(
        seed=2, top_k=50, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.2, **COMMON
    ),
    SamplingParams(seed=3, temperature=1.3, min_p=0.01, prompt_logprobs=1, **COMMON),
]
PROMPTS = random_prompts([250, 33, 15, 70])
CHUNKS = [
    {"long_prefill_token_threshold": 1},
    {"long_prefill_token_threshold": 7},
    {"max_num_batched_tokens": 16},
    {"max_num_batched_tokens": 101},
]


def bits(results):
    return [(r.outputs[0].token_ids, r.outputs[0].logprobs, r.prompt_logprobs) for r in results]


def run(llm, prompts=PROMPTS, params=PARAMS):
    return llm.generate(prompts, params, use_tqdm=False)


# Only a real model's matrices are large enough to be cut into many tiles, and shared by threads.
with_a_real_model = pytest.mark.parametrize("load", [SMOL, "qwen2-sliding"], indirect=True)
with_small_models = pytest.mark.parametrize("load", ["llama", "qwen2-sliding"], indirect=True)


@pytest.fixture
def load(request, tiny):
    """Drafts would change the number of steps, which shows here that a feature was used."""
    model = SMOL if request.param == SMOL else tiny(request.param)
    return functools.partial(LLM, model, speculative_config="none")


@pytest.fixture
def alone(load):
    return each_alone(*load.args)


@functools.cache
def each_alone(model):
    """Each request by itself, cold, in one chunk, captured, on two threads."""
    llm = LLM(model, speculative_config="none", threads=2, enable_prefix_caching=False)
    results = bits(run(llm, prompt, p)[0] for prompt, p in zip(PROMPTS, PARAMS, strict=True))
    assert llm._engine.scheduler.stats.steps == 24 * len(PROMPTS)
    return results


@with_a_real_model
def test_among_31_others(load, alone):
    llm, others = load(max_num_batched_tokens=2048), random_prompts(range(1, 29), seed=1)
    results = run(
        llm, others[:9] + PROMPTS + others[9:], PARAMS[:1] * 9 + PARAMS + PARAMS[1:2] * 19
    )
    assert bits(results[9:13]) == alone
    assert llm._engine.scheduler.stats.steps == 24


@pytest.mark.parametrize(
    ("load", "settings"),
    [
        *itertools.product(["llama", "qwen2-sliding"], CHUNKS),
        *itertools.product([SMOL], CHUNKS[1::2]),
    ],
    indirect=["load"],
    ids=str,
)
def test_in_chunks(load, alone, settings):
    llm = load(**settings)
    assert bits(run(llm)) == alone
    assert llm._engine.scheduler.stats.steps >= 23 + 250 / min(settings.values())


@with_small_models
def test_from_the_prefix_cache(load, alone):
    llm = load()
    run(llm)
    results = run(llm)
    assert bits(results) == alone
    assert [result.num_cached_tokens for result in results] == [240, 32, 0, 0]


@with_small_models
def test_continued_from_its_own_output(load, alone):
    """Cached by decoding or recomputed by prefill, the next tokens are the same."""
    llm, (tokens, logprobs, _) = load(), alone[1]
    for cached in (0, 48):
        (result,) = run(llm, PROMPTS[1] + tokens[:20], PARAMS[1])
        assert (result.num_cached_tokens, result.outputs[0].logprobs[:4]) == (cached, logprobs[20:])
        llm = load()
        run(llm)


@with_small_models
@pytest.mark.parametrize("caching", [True, False])
def test_preempted(load, alone, caching):
    groups = load()._engine.scheduler.kv_cache.groups
    llm = load(num_gpu_blocks_override=25 * groups, enable_prefix_caching=caching)
    assert bits(run(llm)) == alone
    assert llm._engine.scheduler.stats.preemptions > 0


@with_a_real_model
def test_eager(load, alone):
    assert bits(run(load(enforce_eager=True))) == alone


@with_a_real_model
@pytest.mark.parametrize("threads", [1, 7])
def test_on_other_numbers_of_threads(load, alone, threads):
    """With more threads than cores, tasks are also taken over from threads that lose theirs."""
    assert bits(run(load(threads=threads))) == alone


@with_small_models
def test_another_seed_gives_other_tokens(load, alone):
    (result,) = run(load(), PROMPTS[1], SamplingParams(seed=9, **COMMON))
    assert result.outputs[0].token_ids != alone[1][0]
