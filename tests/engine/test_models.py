"""Whole models against transformers."""

import functools
import json

import pytest
import torch

from llm_engine import LLM, SamplingParams
from tests.models import FAMILIES, GPT2, SMOL, SPARSE
from tests.truth import TOKENS, across_ties, output_length, prompts_for, scores

GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0)


def greedy(name, **settings):
    return LLM(name, dtype="float32", **settings).generate(
        prompts_for(name), GREEDY, use_tqdm=False
    )


shared_greedy = functools.cache(greedy)


def texts_of(results):
    return tuple((*r.prompt_token_ids, *r.outputs[0].token_ids) for r in results)


def assert_greedy(name, results):
    """Each token is the likeliest after those before it, so transformers would write the same."""
    expected = scores(name, texts_of(results))
    for result, prompt, theirs in zip(results, prompts_for(name), expected, strict=True):
        output, start = result.outputs[0], len(prompt) - 1
        assert result.prompt_token_ids == prompt
        assert len(output.token_ids) == output_length(name, prompt)
        assert output.token_ids == theirs.likeliest[start:]
        got = [row[t].logprob for row, t in zip(output.logprobs, output.token_ids, strict=True)]
        assert got == pytest.approx(theirs.logprobs[start:].tolist(), abs=1e-3)


def assert_greedy_output_is_equal(name, **settings):
    assert_greedy(name, greedy(name, **settings))


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models_in_float32(name):
    assert_greedy(name, shared_greedy(name, backend="cpu"))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(tiny, family, backend):
    assert_greedy(tiny(family), shared_greedy(tiny(family), backend=backend))


def test_each_instruction_set(tiny, isa):
    assert_greedy_output_is_equal(tiny("qwen3"))


# Rounding may choose other positions, so test_sparse_attention.py hands ours to transformers.
@pytest.mark.parametrize("name", [SMOL, GPT2, *(name for name in FAMILIES if name not in SPARSE)])
def test_logprobs_in_the_default_dtype(tiny, name):
    name = tiny(name) if name in FAMILIES else name
    whole = texts_of(shared_greedy(name, backend="cpu"))
    llm = LLM(name)
    assert llm._engine.executor.backend.dtype.itemsize == 2
    texts = [list(text[:-1]) for text in whole]
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    for result, text, exact in zip(results, whole, scores(name, whole), strict=True):
        got = [e[t].logprob for e, t in zip(result.prompt_logprobs[1:], text[1:-1], strict=True)]
        if got != pytest.approx(exact.logprobs[:-1].tolist(), abs=0.05):
            runs = torch.cat([exact.logprobs[None], across_ties(name, text)])
            nearest = (runs[:, :-1] - torch.tensor(got)).abs().argmin(0, keepdim=True)
            assert got == pytest.approx(runs.gather(0, nearest)[0].tolist(), abs=0.05)


def test_the_small_checkpoints_have_what_they_are_meant_to_test(tiny):
    assert len(list(tiny("llama").glob("*.safetensors"))) > 1
    caches = LLM(tiny("qwen2-sliding"))._engine.executor.batch.caches
    assert [cache.shape.window for cache in caches] == [None, 37, 37]
    assert caches[0].block_table.data_ptr() != caches[1].block_table.data_ptr()


@pytest.mark.parametrize("family", ["llama3", "qwen2-sliding"])
def test_configs_in_the_older_format_mean_the_same(tiny, edited, family):
    rope = json.loads((tiny(family) / "config.json").read_text())["rope_parameters"]
    theta = rope.pop("rope_theta")
    old = edited(
        family=family, rope_parameters=None, rope_scaling=rope, rope_theta=theta, layer_types=None
    )
    assert_greedy(tiny(family), greedy(old))
