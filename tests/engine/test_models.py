"""Whole models against transformers."""

import json

import pytest
import torch

from llm_engine import LLM, SamplingParams
from tests.models import FAMILIES, GPT2, SMOL
from tests.truth import TOKENS, across_ties, truth

GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0)


def assert_greedy_output_is_equal(name, **settings):
    prompts, outputs, logprobs = truth(name)
    results = LLM(name, dtype="float32", **settings).generate(prompts, GREEDY, use_tqdm=False)
    assert [result.outputs[0].token_ids for result in results] == outputs
    for result, output, expected in zip(results, outputs, logprobs, strict=True):
        got = [
            entry[t].logprob for entry, t in zip(result.outputs[0].logprobs, output, strict=True)
        ]
        assert got == pytest.approx(expected[-len(output) :].tolist(), abs=1e-3)


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models_in_float32(name):
    assert_greedy_output_is_equal(name)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float32(tiny, family, backend):
    assert_greedy_output_is_equal(tiny(family), backend=backend)


def test_each_instruction_set(tiny, isa):
    assert_greedy_output_is_equal(tiny("qwen3"))


@pytest.mark.parametrize("name", [SMOL, GPT2, *FAMILIES])
def test_logprobs_in_the_default_dtype(tiny, name):
    name = tiny(name) if name in FAMILIES else name
    prompts, outputs, _ = truth(name)
    llm = LLM(name)
    assert llm._engine.executor.backend.dtype.itemsize == 2
    texts = [(prompt + output)[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    for result, text, runs in zip(results, texts, across_ties(name), strict=True):
        got = [e[t].logprob for e, t in zip(result.prompt_logprobs[1:], text[1:], strict=True)]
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
    prompts, outputs, _ = truth(tiny(family))
    results = LLM(old, dtype="float32").generate(prompts, GREEDY, use_tqdm=False)
    assert [result.outputs[0].token_ids for result in results] == outputs
