"""The other kinds of model on the cuda backend, against the reference backend."""

import numpy as np
import pytest

from llm_engine import LLM, LoRARequest, SamplingParams
from tests.cuda.test_engine import bits, load
from tests.devices import ON_GPU
from tests.families.checkpoints import asking, picture, save_adapter
from tests.models import RELATIVES, random_prompts

GREEDY = SamplingParams(temperature=0, max_tokens=32 if ON_GPU else 3, ignore_eos=True, logprobs=0)
PROMPTS = random_prompts([300, 41, 3] if ON_GPU else [41, 3])


def assert_equal_to_the_reference(folder, work, **settings):
    settings |= {"dtype": "float32"}
    expected = work(LLM(folder, backend="reference", device="cpu", **settings))
    for got, wanted in zip(work(load(folder, **settings)), expected, strict=True):
        ours, theirs = got.outputs[0], wanted.outputs[0]
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=5e-3)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        "gemma4",
        "gpt-oss",
        *["gemma2", "gemma4-moe", "gemma4-unified", "mimo"] * ON_GPU,
        "phi3",
        "granite-moe",
        "deepseek3",
    ],
)
def test_decoders(tiny, family):
    assert_equal_to_the_reference(tiny(family), lambda llm: llm.generate(PROMPTS, GREEDY))


@pytest.mark.parametrize("family", RELATIVES if ON_GPU else ["llama4", "minimax-m2", "laguna"])
def test_near_relatives(tiny, family):
    assert_equal_to_the_reference(tiny(family), lambda llm: llm.generate(PROMPTS, GREEDY))


def test_the_fallback(tiny):
    def work(llm):
        return llm.generate(PROMPTS, GREEDY)

    assert_equal_to_the_reference(tiny("qwen3"), work, model_impl="transformers")


def test_adapters(tiny, tmp_path):
    loras = [LoRARequest("a", i, save_adapter(tiny(), tmp_path / str(i), i)) for i in range(2)]

    def work(llm):
        return llm.generate([PROMPTS[-1]] * 3, GREEDY, lora_request=[*loras, None])

    assert_equal_to_the_reference(tiny(), work, enable_lora=True)
    llm = load(tiny(), enable_lora=True, batch_invariant=True)
    assert bits(work(llm))[1:2] == bits(llm.generate(PROMPTS[-1], GREEDY, lora_request=loras[1]))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("idefics3", {"do_image_splitting": False}),
        *((family, None) for family in ["qwen2-vl", "gemma3-vl", "gemma4-unified-vl"]),
        # The emulator takes minutes over these.
        *((family, None) for family in ["qwen3-vl", "gemma4-vl", "gemma4-vl-moe"] if ON_GPU),
    ],
)
def test_images(tiny, family, sizes):
    def work(llm):
        return llm.chat(asking(picture(40, 24), "?"), GREEDY)

    small = {} if ON_GPU else {"max_model_len": 112, "encoder_cache_tokens": 64}
    assert_equal_to_the_reference(tiny(family), work, mm_processor_kwargs=sizes, **small)


def test_scores(tiny):
    settings = {"dtype": "float32", "max_model_len": 96 if ON_GPU else 24}
    reference = LLM(tiny("bert-1"), backend="reference", device="cpu", **settings)
    got, expected = (
        [result.outputs.score for result in llm.score("Why?", ["So.", "", "It is not known."])]
        for llm in (load(tiny("bert-1"), **settings), reference)
    )
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"] + ["mpnet"] * ON_GPU)
def test_embeddings(tiny, family):
    settings = {"dtype": "float32", "runner": "pooling", "max_model_len": 512 if ON_GPU else 48}
    reference = LLM(tiny(family), backend="reference", device="cpu", **settings)
    got, expected = (
        [result.outputs.embedding for result in llm.embed(PROMPTS)]
        for llm in (load(tiny(family), **settings), reference)
    )
    np.testing.assert_allclose(got, expected, atol=1e-4)
