"""Embeddings offline, against sentence-transformers."""

import shutil

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from llm_engine import LLM, InvalidRequest, SetupError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "a", "Die Straße ist naß. " * 4, "words " * 400]


def embed(llm, texts=TEXTS, **options):
    results = llm.embed(texts, use_tqdm=False, **{"truncate_prompt_tokens": -1} | options)
    return np.float32([result.outputs.embedding for result in results])


@pytest.mark.parametrize(
    ("family", "mode", "normalizes", "backend"),
    [
        ("bert", "mean", True, "cpu"),
        ("bert", "cls", False, "reference"),
        ("roberta", "max", False, "cpu"),
        ("qwen3", "lasttoken", True, "cpu"),
        ("mistral", "lasttoken", False, "reference"),
        ("qwen2", "weightedmean", True, "cpu"),
    ],
)
def test_against_sentence_transformers(tiny, tmp_path, family, mode, normalizes, backend):
    plain = shutil.copytree(
        tiny(family), tmp_path / "plain", ignore=shutil.ignore_patterns("chat*")
    )
    body = modules.Transformer(str(plain), max_seq_length=530)
    body.tokenizer.pad_token = "<eos>"
    pooling = modules.Pooling(body.get_embedding_dimension(), mode)
    SentenceTransformer(modules=[body, pooling, *[modules.Normalize()] * normalizes]).save(
        str(tmp_path)
    )
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS, batch_size=1)
    got = embed(LLM(tmp_path, dtype="float32", backend=backend))
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_the_real_minilm():
    expected = SentenceTransformer(MINILM).encode(TEXTS)
    np.testing.assert_allclose(embed(LLM(MINILM, dtype="float32")), expected, atol=1e-5)
    np.testing.assert_allclose(embed(LLM(MINILM)), expected, atol=1e-3)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_the_same_bits_alone_and_among_others(tiny, family):
    llm = LLM(tiny(family), runner="pooling", enforce_eager=True)
    alone = np.concatenate([embed(llm, [text]) for text in TEXTS])
    llm = LLM(tiny(family), runner="pooling", max_num_batched_tokens=50)
    for _ in range(2):
        assert np.array_equal(embed(llm, TEXTS * 3), np.tile(alone, (3, 1)))
    assert (llm.embed(TEXTS[2], use_tqdm=False)[0].num_cached_tokens > 0) == (family == "qwen3")


def test_fewer_dimensions(tiny):
    llm = LLM(tiny("bert"))
    start = embed(llm)[:, :10]
    expected = start / np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(llm, dimensions=10), expected, atol=1e-6)


def test_mistakes_are_named(tiny):
    llm = LLM(tiny("bert"))
    for call, message in [
        (lambda: llm.embed("a" * 599), "601 tokens, but this model takes 600"),
        (lambda: llm.embed("a", dimensions=49), "from 1 to the model's 48"),
        (lambda: llm.embed("a", truncate_prompt_tokens=2), "leaves no room for text"),
        (lambda: llm.generate("a"), "only embeddings"),
        (lambda: LLM(tiny()).embed("a"), 'runner="pooling"'),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()
    with pytest.raises(SetupError, match="this model is an encoder"):
        LLM(tiny("bert"), runner="generate")
