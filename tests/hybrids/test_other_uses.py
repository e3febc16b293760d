"""A hybrid as an embedding model and as a target for draft heads, and under transformers."""

import numpy as np
import pytest
import torch
import transformers

from llm_engine import LLM, SamplingParams, SetupError
from llm_engine.heads.settings import TrainingSettings
from llm_engine.heads.training import train_heads
from llm_proto.settings import EngineSettings
from tests import truth
from tests.engine.drafters import QUESTIONS
from tests.engine.test_same_tokens import PROMPTS, run


@pytest.mark.parametrize("family", ["lfm2", "mamba2"])
@torch.no_grad()
def test_embeddings_are_the_same_from_a_checkpoint_and_in_chunks(tiny, family):
    llm = LLM(tiny(family), runner="pooling", dtype="float32", max_num_batched_tokens=37)
    results = [llm.embed(PROMPTS, use_tqdm=False) for _ in range(2)]
    assert results[1][0].num_cached_tokens > 200
    first, again = (np.array([r.outputs.embedding for r in each]) for each in results)
    assert (first == again).all()
    body = transformers.AutoModelForCausalLM.from_pretrained(tiny(family)).base_model
    last = torch.stack([body(torch.tensor([prompt]))[0][0, -1] for prompt in PROMPTS])
    np.testing.assert_allclose(first, torch.nn.functional.normalize(last), atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3.5"])
def test_a_prompt_that_has_a_checkpoint_is_scored_from_its_start(tiny, family):
    llm, prompt = LLM(tiny(family), dtype="float32", max_num_batched_tokens=37), PROMPTS[0]
    _, again = (run(llm, [prompt], SamplingParams(max_tokens=1))[0] for _ in range(2))
    assert again.num_cached_tokens > 200
    rows = run(llm, [prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))[0].prompt_logprobs
    (expected,) = truth.scores(str(tiny(family)), (tuple(prompt),))
    ours = [row[token].logprob for row, token in zip(rows[1:], prompt[1:], strict=True)]
    assert ours == pytest.approx(expected.logprobs.tolist(), abs=1e-3)


def train(folder, into, method):
    (into / "prompts.txt").write_text("\n".join(QUESTIONS[:30]))
    sizes = {"output_len": 16, "held_out": 6, "epochs": 8, "learning_rate": 0.01}
    settings = TrainingSettings(
        output_dir=str(into), method=(method,), prompts=str(into / "prompts.txt"), **sizes
    )
    engine = EngineSettings(max_model_len=128, kv_cache_memory_bytes=2**24)
    return list(train_heads(str(folder), engine, settings))


@pytest.mark.parametrize(("family", "method"), [("lfm2", "eagle3"), ("mamba", "medusa")])
def test_draft_heads_are_trained_and_then_draft(tiny, tmp_path, family, method):
    assert max(found["tokens_per_step"] for found in train(tiny(family), tmp_path, method)) > 1


def test_eagle_is_refused_before_any_training_if_there_is_no_attention(tiny, tmp_path):
    with pytest.raises(SetupError, match=r"has no attention.* --method medusa"):
        train(tiny("mamba"), tmp_path, "eagle3")
    assert not list(tmp_path.glob("corpus*"))


@pytest.mark.parametrize("family", ["lfm2", "nemotron-h", "mamba", "qwen3.5"])
def test_transformers_code_cannot_serve_a_hybrid(tiny, family):
    with pytest.raises(SetupError, match=r"it has (conv|linear_attention) layers"):
        LLM(tiny(family), model_impl="transformers")
