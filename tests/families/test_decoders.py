"""What the decoder families have beyond their logits, which `test_models.py` compares."""

import json
import shutil

import pytest
import torch
import transformers
from structlog.testing import capture_logs

from llm_engine import LLM, SamplingParams, SetupError
from tests.engine.test_models import assert_greedy_output_is_equal
from tests.engine.test_same_tokens import PARAMS, PROMPTS, bits, run
from tests.models import LLAMA, random_prompts, randomize, save_tokenizer
from tests.truth import truth


@pytest.mark.parametrize("family", ["mistral", "gemma3", "granite-moe", "deepseek3"])
def test_the_same_tokens_whatever_happens(tiny, family):
    llm = LLM(tiny(family), speculative_config="none", enforce_eager=True, threads=1)
    alone = bits(run(llm, prompt, p)[0] for prompt, p in zip(PROMPTS, PARAMS, strict=True))
    cached = run(llm)
    assert (bits(cached), cached[0].num_cached_tokens) == (alone, 240)
    drafts = {"method": "draft_model", "model": str(tiny(family)), "adaptive": False}
    llm = LLM(tiny(family), speculative_config=drafts, max_num_batched_tokens=23)
    assert bits(run(llm)) == alone
    assert sum(llm._engine.scheduler.stats.accepted_tokens) > 30
    blocks = 18 * llm._engine.scheduler.kv_cache.groups
    many = [*PROMPTS, *random_prompts([15] * 12, seed=1)], PARAMS * 4
    llm = LLM(tiny(family), num_gpu_blocks_override=blocks if family != "gemma3" else 18 * 3)
    assert bits(run(llm, *many))[:4] == alone
    assert llm._engine.scheduler.stats.preemptions > 0


def test_windows_free_the_blocks_behind_them(tiny):
    """Eight such sequences would otherwise need 200 blocks."""
    params = SamplingParams(temperature=0, max_tokens=380, ignore_eos=True)
    prompts = random_prompts([20] * 8)
    llm = LLM(tiny("mistral"), num_gpu_blocks_override=8 * 5)
    assert bits(run(llm, prompts, params)) == bits(run(LLM(tiny("mistral")), prompts, params))
    assert llm._engine.scheduler.stats.preemptions == 0


def test_latent_attention_caches_only_the_latent_and_its_rotary_part(tiny):
    caches = LLM(tiny("deepseek3"))._engine.executor.batch.caches
    assert {cache.blocks.shape[1] for cache in caches} == {16 * (48 + 16)}


def test_longrope_goes_by_the_longest_sequence_allowed_which_is_at_first_the_original(
    tiny, tmp_path
):
    folder = shutil.copytree(tiny("phi3"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["original_max_position_embeddings"] = 64
    config["rope_parameters"]["original_max_position_embeddings"] = 64
    (folder / "config.json").write_text(json.dumps(config))
    prompts, outputs, _ = truth(folder)
    with capture_logs() as logs:
        assert LLM(folder)._engine.limits.max_model_len == 64
    assert [line["at_most"] for line in logs if "--max-model-len" in line["event"]] == [1024]
    fingerprints = set()
    for index, longest, count in ((5, 1024, 64), (3, None, 40)):
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        llm = LLM(folder, dtype="float32", max_model_len=longest)
        assert run(llm, prompts[index], params)[0].outputs[0].token_ids == outputs[index][:count]
        fingerprints.add(llm._engine.scheduler.fingerprint)
    assert len(fingerprints) == 2


def saved(config, folder, **options):
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


OTHERS = {
    "olmo2": lambda: transformers.Olmo2Config(**LLAMA, pad_token_id=None),
    "starcoder2": lambda: transformers.Starcoder2Config(**LLAMA, sliding_window=37),
    "cohere": lambda: transformers.CohereConfig(**LLAMA, logit_scale=0.5, pad_token_id=None),
}


@pytest.mark.parametrize(
    ("name", "backend"), [("olmo2", "cpu"), ("starcoder2", "cpu"), ("cohere", "reference")]
)
def test_other_decoders_run_through_transformers(tmp_path, name, backend):
    with capture_logs() as logs:
        assert_greedy_output_is_equal(saved(OTHERS[name](), tmp_path), backend=backend)
    assert any("slower path" in line["event"] for line in logs)


def test_attention_that_is_not_standard_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"VaultGemmaForCausalLM is not supported.*softcap"):
        LLM(saved(transformers.VaultGemmaConfig(**LLAMA, final_logit_softcapping=None), tmp_path))


def test_pickled_weights_are_refused(tmp_path):
    (saved(OTHERS["olmo2"](), tmp_path) / "model.safetensors").unlink()
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="safetensors files only"):
        LLM(tmp_path)


def test_remote_code_runs_only_if_it_is_trusted(tiny, edited, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    folder = edited(architectures=["Own"], model_type="own", auto_map=classes)
    (folder / "own.py").write_text(
        "import transformers\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig): model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM): config_class = OwnConfig\n"
    )
    with pytest.raises(SetupError, match="only with --trust-remote-code"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()
    prompts, outputs, _ = truth(tiny())
    llm = LLM(folder, trust_remote_code=True, dtype="float32")
    (result,) = run(llm, prompts[3], SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert (result.outputs[0].token_ids, (tmp_path / "ran").exists()) == (outputs[3][:8], True)
