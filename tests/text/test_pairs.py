"""Pairs of texts as tokens, against transformers' tokenizer."""

import itertools

import pytest
import transformers

from llm_proto import InvalidRequest
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel
from llm_text.scoring import ScoreParams, Scoring

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def text():
    return TextModel(ModelFiles(RERANKER))


def encoded(text, pairs, longest=512, **options):
    requests = [c.request for c in Scoring(text, pairs, ScoreParams(**options), longest).choices]
    return [(request.prompt.tolist(), request.second_segment) for request in requests]


def words(count):
    return " ".join(str(i % 97) for i in range(count))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("longest", [20, 21])
def test_the_longer_text_is_truncated_first(text, side, longest):
    theirs = transformers.AutoTokenizer.from_pretrained(RERANKER, truncation_side=side)
    texts = [words(count) for count in (0, 3, 8, 9, 10, 17, 18, 25, 26, 3000)]
    pairs = list(itertools.product(texts, texts))
    batch = theirs(pairs, truncation=True, max_length=longest)
    expected = [
        (ids, types.index(1))
        for ids, types in zip(batch["input_ids"], batch["token_type_ids"], strict=True)
    ]
    assert encoded(text, pairs, longest, truncation_side=side) == expected
    assert encoded(text, pairs, truncate_prompt_tokens=longest, truncation_side=side) == expected


def test_each_text_has_a_limit_of_its_own(text):
    got = encoded(text, [(words(9), words(9000))], max_tokens_per_query=2, max_tokens_per_doc=300)
    assert got == encoded(text, [(words(2), words(300))])
    ((ids, _),) = encoded(text, [("a", "unaffable words")], max_tokens_per_doc=2)
    assert ids[3:-1] == text.tokenizer.encode("unaffable", False)[:2]


def test_what_cannot_be_encoded_is_refused(text):
    for document, options, message in [
        ("a", {"truncate_prompt_tokens": 3}, "no room for text"),
        (words(509), {"truncation": False}, "context_length_exceeded"),
        ("\ud800", {}, "not valid Unicode"),
        ("\ud800", {"max_tokens_per_doc": 3}, "not valid Unicode"),
        ("a", {"chat_template_kwargs": {"a": 1}}, "no score template"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            encoded(text, [("a", document)], **options)
    with pytest.raises(InvalidRequest, match="over 5,000 tokens in all"):
        Scoring(text, [(words(600), "a")] * 10, ScoreParams(), 512, most_tokens=5000)
    assert len(encoded(text, [("a", words(508))], truncation=False)[0][0]) == 512
