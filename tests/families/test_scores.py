"""Scores and classes offline, against sentence-transformers and transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from llm_engine import LLM, InvalidRequest, LoRARequest, SetupError
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.families.classifiers import LONGEST
from tests.families.test_embeddings import change
from tests.parallel.ranks import started

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "Where is the cat?"
# <eos> is the padding token too.
DOCUMENTS = ["A cat sits on the mat.", "", "Naß <eos> ist die Straße<eos>", "many words " * 90]
SCORE_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}Is it relevant?"
    "{% if add_generation_prompt %} Answer:{% endif %}"
)


def load(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "num_gpu_blocks_override": 128} | settings)


def score(llm, query=QUERY, documents=DOCUMENTS, **options):
    return [r.outputs.score for r in llm.score(query, documents, use_tqdm=False, **options)]


def classify(llm, inputs, **options):
    return [r.outputs for r in llm.classify(inputs, use_tqdm=False, **options)]


def predict(theirs, query=QUERY, documents=DOCUMENTS, **options):
    return theirs.predict([(query, document) for document in documents], batch_size=1, **options)


def check_against_pipeline(folder, llm, inputs):
    pipeline = transformers.pipeline("text-classification", str(folder), top_k=None)
    labels = pipeline.model.config.id2label
    for given, ours in zip(inputs, classify(llm, inputs, truncate_prompt_tokens=-1), strict=True):
        (ranked,) = pipeline([given], truncation=True)
        probs = {entry["label"]: entry["score"] for entry in ranked}
        expected = [probs[labels[i]] for i in range(len(labels))]
        np.testing.assert_allclose(ours.probs, expected, atol=2e-5)
        assert (ours.label, ours.num_classes) == (ranked[0]["label"], len(labels))


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("bert", "cpu"),
        ("bert", "reference"),
        ("roberta", "cpu"),
        ("xlmr", "reference"),
        ("mpnet", "cpu"),
        ("distilbert", "cpu"),
        ("modernbert", "cpu"),
        ("modernbert_mean", "cpu"),
        ("qwen3", "cpu"),
        ("gpt2", "reference"),
    ],
)
def test_scores_against_sentence_transformers(tiny, family, backend):
    folder = tiny(f"{family}-1")
    theirs, llm = CrossEncoder(str(folder)), load(folder, backend=backend)
    logits = predict(theirs, activation_fn=torch.nn.Identity())
    assert np.ptp(logits) > 0.01
    np.testing.assert_allclose(score(llm, use_activation=False), logits, atol=1e-4)
    np.testing.assert_allclose(score(llm), predict(theirs), atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "xlmr", "distilbert", "modernbert_mean", "gemma2"])
def test_classes_against_transformers(tiny, family):
    folder, pair = tiny(f"{family}-3"), {"text": QUERY, "text_pair": DOCUMENTS[0]}
    check_against_pipeline(folder, load(folder), [*filter(None, DOCUMENTS), pair])


@pytest.mark.parametrize(
    ("name", "problem"),
    [("bert-3", "multi_label_classification"), ("bert-3", "regression"), ("bert-1", None)],
)
def test_the_kind_of_problem_decides_the_activation(edited, name, problem):
    folder = edited(family=name, problem_type=problem)
    check_against_pipeline(folder, llm := load(folder), DOCUMENTS[:1])
    assert sum(classify(llm, DOCUMENTS[0])[0].probs) != pytest.approx(1, abs=0.01)


def test_a_saved_cross_encoder_keeps_its_activation_length_and_prompt(tiny, tmp_path):
    options = {"prompts": {"ask": "Q: ", "find": "Find "}, "default_prompt_name": "ask"}
    made = CrossEncoder(
        str(tiny("bert-1")), activation_fn=torch.nn.Tanh(), max_length=40, **options
    )
    made.save(str(tmp_path), create_model_card=False)
    theirs, llm = CrossEncoder(str(tmp_path)), load(tmp_path)
    assert len(llm.score(QUERY, DOCUMENTS[-1], use_tqdm=False)[0].prompt_token_ids) == 40
    for ours, same in [
        ({}, {}),
        ({"prompt_name": "find"},) * 2,
        ({"instruction": ""}, {"prompt": ""}),
    ]:
        np.testing.assert_allclose(score(llm, **ours), predict(theirs, **same), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3", {}), ("granite", {"enforce_eager": True})]
)
def test_a_language_model_scores_by_two_tokens_logits(tiny, tmp_path, family, settings):
    """Qwen3-Reranker is saved in this way."""
    plain = shutil.copytree(tiny(family), tmp_path / "plain")
    (plain / "chat_template.jinja").write_text(SCORE_TEMPLATE)
    change(plain / "tokenizer_config.json", pad_token="<eos>", model_max_length=LONGEST + 20)
    body = modules.Transformer(
        str(plain),
        transformer_task="text-generation",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    made = CrossEncoder(modules=[body, LogitScore(70, 80 if family == "qwen3" else None)])
    made.save(str(tmp_path), create_model_card=False)
    theirs, llm = CrossEncoder(str(tmp_path)), load(tmp_path, max_num_batched_tokens=32, **settings)
    np.testing.assert_allclose(score(llm), predict(theirs), atol=1e-4)
    expected = predict(theirs, prompt="Be strict.")
    np.testing.assert_allclose(score(llm, instruction="Be strict."), expected, atol=1e-4)
    again = llm.score(QUERY, DOCUMENTS[-1], use_tqdm=False)[0]
    assert again.num_cached_tokens > 0
    assert llm.get_tokenizer().decode(again.prompt_token_ids).endswith("relevant? Answer:")


def test_a_decoders_head_on_several_ranks(tiny):
    expected = score(load(folder := tiny("qwen3-1")))
    with started(folder, "tp2 pp2", num_gpu_blocks_override=128) as llm:
        np.testing.assert_allclose(score(llm), expected, atol=1e-5)


def test_a_head_of_dense_modules(tiny, tmp_path):
    body = modules.Transformer(str(tiny("bert-1")))
    steps = [
        modules.Pooling(48, "cls"),
        modules.Dense(48, 20, bias=False, activation_function=torch.nn.GELU()),
        modules.LayerNorm(20),
        modules.Dense(20, 1, activation_function=None, module_output_name="scores"),
    ]
    torch.nn.init.normal_(steps[2].norm.weight), torch.nn.init.normal_(steps[2].norm.bias)
    CrossEncoder(modules=[body, *steps]).save(str(tmp_path), create_model_card=False)
    expected = predict(CrossEncoder(str(tmp_path)))
    np.testing.assert_allclose(score(load(tmp_path)), expected, atol=1e-5)


def test_a_score_template_of_the_users(tiny):
    llm = load(folder := tiny("llama-1"), chat_template=SCORE_TEMPLATE)
    text = f"<query>{QUERY}\n<document>A cat\nIs it relevant?"
    assert score(llm, documents="A cat") == classify(llm, text)[0].probs
    assert score(llm, documents="A cat sits", max_tokens_per_doc=5) == score(llm, documents="A cat")
    with pytest.raises(InvalidRequest, match="drops the messages"):
        score(load(folder, chat_template="{{ messages[0].content }}", enforce_eager=True))


def test_an_embedder_scores_by_cosine(tiny, tmp_path):
    steps = [modules.Transformer(str(tiny("bert-1"))), modules.Pooling(48, "mean")]
    SentenceTransformer(modules=steps).save(str(tmp_path), create_model_card=False)
    theirs, llm = SentenceTransformer(str(tmp_path)), load(tmp_path)
    vectors = theirs.encode([QUERY, *DOCUMENTS], batch_size=1)
    expected = theirs.similarity(vectors[:1], vectors[1:])[0]
    np.testing.assert_allclose(score(llm), expected, atol=1e-5)
    assert score(llm, ["a", "b"], ["a", "b"]) == pytest.approx([1, 1])
    with pytest.raises(InvalidRequest, match=r"gives only embeddings\. Call embed"):
        llm.classify("a")


@pytest.mark.parametrize("name", ["bert-1", "modernbert_mean-1", "qwen3-1"])
def test_a_scores_bits_do_not_depend_on_the_batch(tiny, name):
    documents = [DOCUMENTS[-1][i : 4 * i] for i in range(40)]
    together = score(load(tiny(name)), documents=documents)
    llm = load(tiny(name), max_num_batched_tokens=16, enforce_eager=True)
    assert [score(llm, documents=document)[0] for document in documents] == together
    assert len(set(together)) > 20


def test_an_adapter_changes_only_its_own_requests(tiny, tmp_path):
    folder, name = tiny("bert-1"), "bert.encoder.layer.1.output.dense"
    down, up = torch.randn(4, 70) / 4, torch.randn(48, 4) / 4
    (adapter := tmp_path / "adapter").mkdir()
    factors = {f"base_model.model.{name}.lora_{k}.weight": v for k, v in (("A", down), ("B", up))}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 4}))
    merged = shutil.copytree(folder, tmp_path / "merged")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{name}.weight"] += up @ down
    save_file(tensors, merged / "model.safetensors")
    llm = load(folder, enable_lora=True)
    adapted = score(llm, lora_request=LoRARequest("own", 1, adapter))
    np.testing.assert_allclose(adapted, score(load(merged)), atol=1e-5)
    assert adapted != score(llm) == score(load(folder))


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"load_format": "dummy"}])
def test_other_weights(tiny, settings):
    got, plain = score(load(tiny("bert-1"), **settings)), score(load(tiny("bert-1")))
    assert got != plain
    np.testing.assert_allclose(got, plain, atol=0.02 if "quantization" in settings else 0.6)


def test_mistakes_in_a_call(tiny):
    llm = load(tiny("bert-1"))
    assert llm.score(QUERY, []) == llm.classify([]) == []
    for call, message in [
        (lambda: llm.score(["a", "b"], ["a", "b", "c"]), "there are 2 for 3 documents"),
        (lambda: llm.score(QUERY, [1]), r"documents\[0\]"),
        (lambda: llm.score(QUERY, DOCUMENTS, truncation=False), "context_length_exceeded"),
        (lambda: llm.classify(DOCUMENTS), "context_length_exceeded"),
        (lambda: llm.embed("a"), "scores pairs of texts. Call score"),
        (lambda: llm.generate("a"), "scores pairs of texts. Call score"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "changes", "settings", "message"),
    [
        ("bert-3", {"architectures": ["BertForTokenClassification"]}, {}, "label for each token"),
        ("qwen3-1", {"architectures": ["Qwen3ForQuestionAnswering"]}, {}, "span of an answer"),
        ("bert-1", {"model_type": "deberta-v2"}, {}, "from these encoders: bert"),
        ("bert-1", {"id2label": {"1": "good"}}, {}, "id2label"),
        ("bert-1", {}, {"model_impl": "transformers"}, "Drop --model-impl"),
        ("qwen3-1", {}, {"model_impl": "transformers"}, "Drop --model-impl"),
        ("qwen3-1", {}, {"runner": "generate"}, "this is a classifier"),
    ],
)
def test_a_head_that_is_not_served_is_refused_by_name(edited, name, changes, settings, message):
    with pytest.raises(SetupError, match=message):
        ModelLoader(ModelFiles(str(edited(family=name, **changes))), EngineSettings(**settings))


def test_the_real_reranker():
    documents = [*DOCUMENTS, "The cat is in the kitchen. " * 200]
    expected = predict(CrossEncoder(RERANKER), documents=documents)
    np.testing.assert_allclose(score(LLM(RERANKER), documents=documents), expected, atol=2e-2)
    np.testing.assert_allclose(score(load(RERANKER), documents=documents), expected, atol=1e-4)


@pytest.mark.large
def test_the_real_classifier():
    check_against_pipeline(SENTIMENT, load(SENTIMENT), ["A fine film.", "Dull, dull. " * 300])
