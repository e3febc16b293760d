"""Whole models against transformers."""

import functools
import json

import pytest
import torch
import transformers

from llm_engine import LLM, SamplingParams
from tests.models import FAMILIES, GPT2, SMOL, random_prompts

TOKENS = 64
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
TEXTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):\n",
    "Q: Why is the sky blue?\nA:",
    "1, 1, 2, 3, 5, 8,",
    "Les misérables est un roman de",
    "A",
]
LEDGER = " ".join(f"On day {i} the baker sold {i * 37 % 101} loaves." for i in range(200))


@functools.cache
def truth(name):
    """Prompts, and for each, transformers' greedy tokens and every token's logprob, in fp32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    if name in (SMOL, GPT2):
        encode = transformers.AutoTokenizer.from_pretrained(name).encode
        # GPT-2 has 1,024 positions, so its long prompt is followed by fewer tokens.
        prompts = [*map(encode, TEXTS), encode(LEDGER)[: 1100 if name == SMOL else 1001]]
    else:
        prompts = random_prompts([1, 5, 16, 17, 40, 100, 255, 700])
    outputs, logprobs = [], []
    for prompt in prompts:
        count = min(TOKENS, model.config.max_position_embeddings - len(prompt))
        ids = torch.tensor([prompt])
        ids = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count
        )
        with torch.no_grad():
            scores = model(ids).logits[0, :-1].log_softmax(-1)
        outputs.append(ids[0, len(prompt) :].tolist())
        logprobs.append(scores.gather(1, ids[0, 1:, None])[:, 0])
    return prompts, outputs, logprobs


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
    prompts, outputs, logprobs = truth(name)
    llm = LLM(name)
    assert llm._engine.executor.backend.dtype.itemsize == 2
    texts = [(prompt + output)[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    for result, text, expected in zip(results, texts, logprobs, strict=True):
        got = [e[t].logprob for e, t in zip(result.prompt_logprobs[1:], text[1:], strict=True)]
        assert got == pytest.approx(expected[:-1].tolist(), abs=0.05)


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
