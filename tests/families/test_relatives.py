"""Wrappers and near relatives of older families, with their files as their makers publish them."""

import json
import shutil

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_engine import LLM, SetupError
from llm_engine.models.base import find_model
from tests.engine.mtp_heads import save_with_head
from tests.engine.test_same_tokens import run
from tests.families.test_config_keys import assert_as_transformers, ours, theirs
from tests.families.test_decoders import saved
from tests.models import FAMILIES, RELATIVES
from tests.parallel.ranks import assert_alike, started
from tests.parallel.test_layouts import GREEDY


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def wrapped(text, folder, outer, inner):
    """A text model's checkpoint inside a wrapper's, beside a tower."""
    shutil.copytree(text, folder)
    tensors = {f"language_model.{n}": t for n, t in load_file(text / "model.safetensors").items()}
    tensors["vision_tower.transformer.layers.0.attention.q_proj.weight"] = torch.ones(4, 4)
    save_file(tensors, folder / "model.safetensors")
    config = outer | {"text_config": config_of(text) | inner, "vision_config": {"hidden_size": 4}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


MISTRAL3 = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
LLAMA4 = {"model_type": "llama4", "architectures": ["Llama4ForConditionalGeneration"]}
KIMI = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
KIMI |= {"auto_map": {"AutoModel": "modeling_kimi_k25.KimiK25ForConditionalGeneration"}}


@pytest.mark.parametrize(
    ("family", "outer", "inner"),
    [
        ("mistral", MISTRAL3, {}),  # Mistral Small 3.1
        ("ministral3", MISTRAL3 | {"tie_word_embeddings": True}, {}),
        ("deepseek3", KIMI, {"model_type": "kimi_k2"}),
        ("llama4", LLAMA4, {"no_rope_layers": [], "layer_types": None, "moe_layers": None}),
    ],
)
def test_a_wrapper_serves_its_text_model(tiny, tmp_path, family, outer, inner):
    folder = wrapped(tiny(family), tmp_path / "model", outer, inner)
    got = ours(folder, trust_remote_code=True)
    torch.testing.assert_close(got, theirs(tiny(family)), atol=1e-3, rtol=0)


def test_a_wrapped_mtp_head_drafts(tiny, tmp_path):
    text = save_with_head(tiny("deepseek3"), tmp_path / "text")
    folder = wrapped(text, tmp_path / "model", KIMI, {"model_type": "kimi_k2"})
    llm = LLM(folder, speculative_config={"method": "mtp", "adaptive": False})
    run(llm, params=GREEDY)
    assert sum(llm._engine.scheduler.stats.accepted_tokens) > 0


def test_a_wrapper_of_another_text_model_is_not_taken_for_mistral(tiny):
    with pytest.raises(SetupError, match="not supported"):
        find_model(MISTRAL3 | {"text_config": config_of(tiny("mistral")) | {"model_type": "new"}})


# Llama 4 Scout's. Its two frequencies are equal, so nothing is blended.
SCOUT = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
SCOUT |= {"original_max_position_embeddings": 64}
PUBLISHED_LAGUNA = {
    "full_attention": {"rope_type": "yarn", "rope_theta": 5e5, "factor": 32.0, "beta_fast": 64.0}
    | {"original_max_position_embeddings": 32, "attention_factor": 1.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0},
}
PUBLISHED_MINIMAX = {"rope_parameters": None, "rope_theta": 1e4, "rotary_dim": 4}
PUBLISHED_MINIMAX |= {"use_qk_norm": True, "qk_norm_type": "per_layer", "sliding_window": None}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("ministral3", {"sliding_window": 20}),
        ("ministral3", {"rope_parameters": None}),
        ("llama4", {"rope_parameters": None, "rope_theta": 1e3, "rope_scaling": SCOUT}),
        ("llama4", {"use_qk_norm": False, "num_experts_per_tok": 2}),
        ("llama4", {"attn_temperature_tuning": False}),
        ("llama4", {"attention_chunk_size": 16}),
        ("glm4-moe", {"rope_parameters": None, "rope_theta": 1e2, "partial_rotary_factor": 0.25}),
        ("glm4-moe", {"norm_topk_prob": False, "n_group": 3, "topk_group": 2}),
        ("minimax-m2", PUBLISHED_MINIMAX),
        ("laguna", {"rope_parameters": None}),
        ("laguna", {"rope_parameters": PUBLISHED_LAGUNA, "partial_rotary_factor": 0.5}),
        ("laguna", {"sliding_window": 9, "gating": "per-head", "partial_rotary_factor": 0.5}),
    ],
)
def test_a_key_is_honoured(tiny, edited, family, changes):
    assert_as_transformers(edited(family=family, **changes), unlike=tiny(family))


def test_laguna_can_gate_each_element(tmp_path):
    config = FAMILIES["laguna"]()
    config.gating = "per-element"
    assert_as_transformers(saved(config, tmp_path))


def test_the_checkpoints_have_the_published_names(tiny):
    def names(family):
        tensors = load_file(tiny(family) / "model.safetensors")
        return {name.removeprefix("model.layers.1.") for name in tensors}

    assert "mlp.experts.e_score_correction_bias" in names("laguna")
    assert "mlp.shared_expert.up_proj.weight" in names("laguna")
    assert "block_sparse_moe.experts.0.w1.weight" in names("minimax-m2")
    assert "feed_forward.experts.gate_up_proj" in names("llama4")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("laguna", "moe_router_logit_softcapping", 30.0),
        ("laguna", "norm_topk_prob", False),
        ("laguna", "swa_attention_sink_enabled", True),
        ("laguna", "moe_apply_router_weight_on_input", True),
        ("laguna", "num_attention_heads_per_layer", [6]),
        ("minimax-m2", "qk_norm_type", "per_head"),
        ("minimax-m2", "use_qk_norm", False),
        ("llama4", "no_rope_layers", [1]),
    ],
)
def test_what_is_not_built_is_refused_by_name(tiny, family, key, value):
    with pytest.raises(SetupError, match=key):
        find_model(config_of(tiny(family)) | {key: value})


@pytest.mark.parametrize("family", RELATIVES)
def test_absent_keys_have_the_defaults_of_transformers(tiny, family):
    given, usual = config_of(tiny(family)), type(FAMILIES[family]())()
    parsed = find_model(given)[1]
    needed = {field.name for field in msgspec.structs.fields(parsed) if field.required}
    kept = {k: v for k, v in given.items() if k in {*needed, "model_type", "architectures"}}
    bare = find_model(kept)[1]
    for key in set(bare.__struct_fields__) - needed:
        if isinstance(value := getattr(usual, key, None), int | float):
            assert getattr(bare, key) == value, key
    assert bare.rope.theta == usual.rope_parameters.get("rope_theta", 5e5)


@pytest.mark.parametrize(
    ("family", "layout"), [("minimax-m2", "tp3"), ("laguna", "tp2"), ("llama4", "tp2 pp2")]
)
def test_ranks_match_one(tiny, family, layout):
    """With three ranks, two have the same key head, which MiniMax's norm must count once."""
    with started(tiny(family)) as one, started(tiny(family), layout) as several:
        assert_alike(run(several, params=GREEDY), run(one, params=GREEDY))
