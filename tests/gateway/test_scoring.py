"""The routes that rerank, score and classify, with real workers."""

import json

import numpy as np
import pytest

from llm_engine import LLM
from llm_gateway.dialects.scoring import RerankRequest, ScoreRequest
from tests.gateway.bodies import EMBEDDINGS, RERANK, SCORE
from tests.servers import Gateway

QUERY = "Where is the cat?"
DOCUMENTS = ["A cat sits on the mat.", "", "Die Straße ist naß.", "many words " * 90]


def ask(gateway, path, **body):
    status, reply = gateway.call(path, {"model": "rank"} | body)
    assert status == 200, reply
    return reply


def scores(gateway, **body):
    return [entry["score"] for entry in ask(gateway, SCORE, **body)["data"]]


def test_every_route_gives_the_offline_scores(small, tiny):
    offline = LLM(tiny("bert-1"), enable_lora=True).score(QUERY, DOCUMENTS, use_tqdm=False)
    expected = [result.outputs.score for result in offline]
    tokens = sum(len(result.prompt_token_ids) for result in offline)
    order = np.argsort(expected)[::-1].tolist()
    assert order not in ([0, 1, 2, 3], [3, 2, 1, 0])
    for path in "/rerank", RERANK, "/v2/rerank":
        reply = ask(small, path, query=QUERY, documents=DOCUMENTS)
        assert reply["results"] == [
            {"index": i, "document": {"text": DOCUMENTS[i]}, "relevance_score": expected[i]}
            for i in order
        ]
        assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    for first, second in ("text_1", "text_2"), ("data_1", "data_2"), ("queries", "items"):
        assert scores(small, **{first: QUERY, second: DOCUMENTS}) == expected
    reply = ask(small, "/score", queries=[QUERY, "Why?"], documents=DOCUMENTS[:1] * 2)
    assert reply["data"][0] == {"index": 0, "object": "score", "score": expected[0]}
    assert reply["data"][1]["score"] != expected[0]


def test_a_thousand_documents_are_ranked_as_each_is_alone(small):
    documents = [f"number {i % 500}" for i in range(1000)]
    results = ask(small, RERANK, query=QUERY, documents=documents, return_documents=False)[
        "results"
    ]
    assert results == sorted(results, key=lambda r: (-r["relevance_score"], r["index"]))
    assert sorted(result["index"] for result in results) == list(range(1000))
    for result in results[::333]:
        (alone,) = scores(small, queries=QUERY, documents=documents[result["index"]])
        assert result == {"index": result["index"], "relevance_score": alone}
    for top_n, count in (3, 3), (0, 1000), (5000, 1000):
        best = ask(small, RERANK, query=QUERY, documents=documents, top_n=top_n)["results"]
        assert [r["index"] for r in best] == [r["index"] for r in results[:count]]


def test_documents_may_be_objects(small):
    def result(document, **options):
        return ask(small, RERANK, query=QUERY, documents=[document], **options)["results"][0]

    plain = result("A cat")
    assert result({"text": "A cat", "id": 7}) == plain | {"document": {"text": "A cat", "id": 7}}
    for document, options, same in [
        ({"content": [{"type": "text", "text": "A cat"}]}, {}, "A cat"),
        ({"a": "cat", "b": "no", "c": 3}, {"rank_fields": ["c", "a"]}, "c: 3\na: cat"),
        ({"a": "cat"}, {"rank_fields": ["a"] * 64}, "a: cat"),
        ("A cat sits", {"max_tokens_per_doc": 5}, "A cat"),
    ]:
        assert result(document, **options)["relevance_score"] == result(same)["relevance_score"]


@pytest.mark.parametrize(
    ("dialect", "query", "documents"),
    [(RerankRequest, "query", "documents"), (ScoreRequest, "text_1", "text_2")],
)
def test_a_small_body_of_many_pairs_counts_as_large(dialect, query, documents):
    """So it is tokenized off the event loop, and does not hold up the small requests."""

    def size(text, texts):
        body = {query: text, documents: texts}
        return dialect.size_to_read(body, len(json.dumps(body)))

    assert size("word " * 400, ["a"] * 400) > 400 * 2000
    assert size("word", ["word " * 100] * 100) < 2**17
    assert size("word", 7) == size("word", None) - 3 < 100


def test_an_embedder_scores_by_cosine(small):
    data = ask(small, EMBEDDINGS, model="bert", input=[QUERY, "A cat", "Rain"])["data"]
    query, *others = np.array([entry["embedding"] for entry in data])
    got = scores(small, model="bert", queries=QUERY, documents=["A cat", "Rain"])
    np.testing.assert_allclose(got, others @ query, atol=1e-6)


@pytest.mark.parametrize(
    ("path", "body", "field", "message"),
    [
        (RERANK, {"documents": []}, "documents", "is empty"),
        (RERANK, {"documents": ["a"] * 2049}, "documents", "the limit is 2,048"),
        (RERANK, {"documents": ["a", {"image": "x"}]}, "documents", "documents[1]: expected a"),
        (RERANK, {"documents": [1]}, "documents", "documents[0]"),
        (RERANK, {"documents": DOCUMENTS, "truncation": False}, "documents", "context_length"),
        (RERANK, {"query": None}, "query", "is required"),
        (RERANK, {"rank_fields": ["a"] * 65}, "rank_fields", "<= 64"),
        (RERANK, {"top_n": -1}, "top_n", ">= 0"),
        (RERANK, {"max_chunks_per_doc": 4}, "max_chunks_per_doc", "not supported"),
        (RERANK, {"model": "text"}, "model", "generates text"),
        (RERANK, {"model": "bert", "instruction": "Find"}, "instruction", "this model embeds"),
        (SCORE, {"queries": ["a", "b"]}, "queries", "there are 2 for 1"),
        (SCORE, {"queries": "a", "text_2": "b"}, "text_2", "exactly one of"),
        (SCORE, {}, "queries", "exactly one of"),
        ("/classify", {"input": []}, "input", "is empty"),
        ("/classify", {"input": DOCUMENTS}, "input", "context_length"),
        ("/classify", {"input": [{"text_pair": "a"}]}, "input", 'a string "text"'),
        ("/classify", {"model": "bert", "input": "a"}, "model", "Use /v1/embeddings"),
        (EMBEDDINGS, {"input": "a"}, "model", "scores pairs of texts. Use /rerank"),
    ],
)
def test_a_mistake_is_named(small, path, body, field, message):
    status, reply = small.call(path, {"model": "rank", "query": "a", "documents": ["b"]} | body)
    assert (status, reply["error"]["param"]) == (400, field)
    assert message in reply["error"]["message"]


def test_classes_behind_a_key_that_is_charged_for_every_input(tiny, tmp_path):
    keys = {"free": {"key": "sk-free"}, "few": {"key": "sk-few", "tokens_per_minute": 60}}
    (file := tmp_path / "keys.json").write_text(json.dumps(keys))
    template = "{% for m in messages %}[CLS]{{ m.content }}[SEP]{% endfor %}"
    inputs = ["Fine.", [257, 5, 258], {"text": QUERY, "text_pair": "On the mat."}]
    flags = "--api-key-file", file, "--chat-template", template
    with Gateway(tiny("bert-3"), *flags) as gateway:

        def classify(key="free", path="/classify", **body):
            return gateway.call(path, body, {"authorization": f"Bearer sk-{key}"})

        offline = LLM(tiny("bert-3"), chat_template=template).classify(inputs, use_tqdm=False)
        expected = [
            {"index": i, "label": r.outputs.label, "probs": r.outputs.probs, "num_classes": 3}
            for i, r in enumerate(offline)
        ]
        gateway.ready()
        assert classify(input=inputs)[1]["data"] == expected
        assert classify(messages=[{"role": "user", "content": "Fine."}])[1]["data"] == expected[:1]
        logits = np.exp(classify(input="Fine.", use_activation=False)[1]["data"][0]["probs"])
        np.testing.assert_allclose(logits / logits.sum(), expected[0]["probs"])
        assert "Use /classify" in classify(path=RERANK, query="a")[1]["error"]["message"]
        assert classify("wrong", input="a")[0] == 401
        assert [classify("few", input=["x" * 28] * 2)[0] for _ in range(2)] == [200, 429]
