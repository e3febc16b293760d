"""A model on the hub that cannot be served is refused before its weights are downloaded."""

import fnmatch
import json
import shutil

import huggingface_hub
import pytest
import transformers

from llm_engine import LLM, SetupError
from tests.families.test_decoders import OTHERS, saved
from tests.models import LLAMA


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """Publishes a folder as `some/model`, and gives the folder that it is downloaded to."""
    cache = tmp_path / "cache"

    def publish(folder):
        def download(name, allow_patterns, **_):
            cache.mkdir(exist_ok=True)
            for path in folder.iterdir():
                if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copyfile(path, cache / path.name)
            return cache

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return cache

    return publish


def assert_refused_at_once(cache, cause):
    with pytest.raises(SetupError, match=cause):
        LLM("some/model")
    assert (cache / "config.json").exists()
    assert list(cache.glob("*.safetensors")) == []


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"], **FP8},
            "^Models of type deepseek_v4 are not supported: they need compressed KV[^.]*.$",
        ),
        (
            {"model_type": "minimax_m3_vl", "architectures": ["MiniMaxM3SparseForCausalLM"]},
            "^Models of type minimax_m3_vl are not supported: they need [^.]*.$",
        ),
        ({"model_type": "unheard_of", "architectures": ["Unheard"]}, "Unheard is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 24}, "head size"),
        ({"intermediate_size": 2**34}, "too little memory"),
    ],
    ids=["v4", "m3", "unknown", "format", "rope", "partial", "head", "size"],
)
def test_a_config_that_cannot_be_served(on_hub, edited, changes, cause):
    assert_refused_at_once(on_hub(edited(**changes)), cause)


def test_a_model_whose_attention_transformers_cannot_hand_over(on_hub, tmp_path):
    config = transformers.VaultGemmaConfig(**LLAMA, final_logit_softcapping=None)
    assert_refused_at_once(on_hub(saved(config, tmp_path / "own")), "its attention has softcap")


def test_a_model_too_large_for_transformers_to_run(on_hub, tmp_path):
    path = saved(OTHERS["olmo2"](), tmp_path / "own") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 2**34}))
    assert_refused_at_once(on_hub(path.parent), "too little memory")


@pytest.mark.parametrize("is_ours", [True, False])
def test_what_can_be_served_is_downloaded(on_hub, tiny, tmp_path, is_ours):
    other = transformers.OlmoeConfig(
        **LLAMA | {"hidden_size": 96, "intermediate_size": 32}, num_experts=9
    )
    cache = on_hub(tiny("deepseek3") if is_ours else saved(other, tmp_path / "own"))
    assert LLM("some/model").generate("Hello", use_tqdm=False)[0].outputs[0].token_ids
    assert (cache / "model.safetensors").exists()
