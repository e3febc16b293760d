"""LFM2, Granite 4, Nemotron-H, Jamba and the Mambas: as they are published, and divided."""

import json
import math
import shutil

import peft
import pytest
import torch
import transformers
from structlog.testing import capture_logs

from llm_engine import LLM, LoRARequest, SamplingParams, SetupError
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.families.test_config_keys import PROMPT, assert_as_transformers, ours, store, theirs
from tests.families.test_delta_net import assert_near, renamed, rewrite
from tests.models import FAMILIES, randomize, save_tokenizer
from tests.parallel.ranks import started
from tests.quantization import writers
from tests.quantization.test_published import FP8_BLOCK, W8A8, scores

UNLIMITED = [0.0, math.inf]  # which json writes as the bare word Infinity
WITH_CODE = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}


def varied(folder, family, **changes):
    """A random checkpoint like the family's, with changes that give it other tensors."""
    usual = FAMILIES[family]()
    torch.manual_seed(0)
    config = type(usual)(**usual.to_dict() | changes)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def loader_of(folder, **settings):
    return ModelLoader(ModelFiles(str(folder)), EngineSettings(**settings))


@pytest.mark.parametrize(
    ("family", "without", "published"),
    [
        (
            "lfm2",
            {"intermediate_size", "layer_types", "rope_parameters", "tie_word_embeddings"},
            {"block_ff_dim": 100, "full_attn_idxs": [1], "rope_theta": 1e6, "block_dim": 72},
        ),
        (
            "lfm2",
            {"tie_word_embeddings"},
            {"block_ff_dim": 100, "intermediate_size": 7, "tie_embedding": True},
        ),
        ("lfm2-moe", {"rope_parameters", "tie_word_embeddings"}, {"rope_theta": 1e6}),
        ("lfm2-moe", set(), {"auto_map": {"AutoModelForCausalLM": "modeling.Lfm2MoeForCausalLM"}}),
        (
            "granite-hybrid",
            {"time_step_limit", "rope_parameters"},
            {
                "layer_types": ["mamba", "attention", "mamba"],
                "position_embedding_type": "nope",
                "normalization_function": "rmsnorm",
                "rope_scaling": None,
            },
        ),
        (
            "nemotron-h",
            {"layers_block_type", "head_dim"},
            {
                "hybrid_override_pattern": "M-M*-",
                "attention_head_dim": 16,
                "time_step_limit": UNLIMITED,
                "auto_map": WITH_CODE,
            },
        ),
        (
            "nemotron-h-moe",
            {"num_hidden_layers"},
            {
                "layers_block_type": ["mamba", "moe", "attention", "mamba"],
                "rope_theta": 10000,
                "partial_rotary_factor": 1.0,
            },
        ),
        ("jamba", set(), {"mamba_dt_rank": "auto", "sliding_window": None}),
        ("mamba", {"tie_word_embeddings"}, {"expand": 16, "rms_norm": True, "ssm_cfg": {}}),
        ("mamba2", set(), {"norm_before_gate": True, "rms_norm": True, "intermediate_size": 144}),
    ],
)
def test_the_published_keys(tiny, edited, family, without, published):
    folder = rewrite(edited(family=family), without, **published)
    assert_near(ours(folder, trust_remote_code=True), theirs(tiny(family)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"norm_eps": 0.1}),
        ("lfm2-moe", {"norm_topk_prob": False}),
        ("granite-hybrid", {"position_embedding_type": "rope"}),
        ("granite-hybrid", {"time_step_limit": [0.3, 0.6]}),
        ("nemotron-h", {"mamba_dt_limit": [0.3, 0.6]}),
        ("nemotron-h-moe", {"n_group": 3, "topk_group": 1}),
        ("mamba2", {"time_step_limit": UNLIMITED}),
    ],
)
def test_keys_that_change_the_result(tiny, edited, family, changes):
    assert_as_transformers(edited(family=family, **changes), unlike=tiny(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"conv_bias": False, "block_auto_adjust_ff_dim": False, "conv_L_cache": 2}),
        ("lfm2-moe", {"use_expert_bias": False}),
        ("granite-hybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
        ("granite-hybrid", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
        ("nemotron-h-moe", {"moe_latent_size": None, "use_conv_bias": False}),
        ("jamba", {"num_experts": 1, "num_experts_per_tok": 1, "tie_word_embeddings": True}),
    ],
)
def test_variants_with_other_tensors(tmp_path, family, changes):
    assert_as_transformers(varied(tmp_path, family, **changes))


def test_the_older_name_of_the_embedding_and_a_stored_copy_of_it(tiny, edited):
    folder = renamed(edited(family="mamba"), "embeddings", "embedding")
    store(folder, lambda stored: {"lm_head.weight": stored["backbone.embedding.weight"].clone()})
    llm = LLM(folder, dtype="float32")
    assert llm._engine.executor.model.head is llm._engine.executor.model.embedding
    assert_near(scores(llm, PROMPT), theirs(tiny("mamba")))


def test_nemotron_under_todays_prefix_and_beside_a_head_that_is_not_used(tiny, edited):
    folder = renamed(edited(family="nemotron-h-moe"), "^backbone", "model")
    store(folder, lambda stored: {"mtp.layers.0.mixer.q_proj.weight": torch.ones(96, 72)})
    assert_near(ours(folder, speculative_config="none"), theirs(tiny("nemotron-h-moe")))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
        ("lfm2", {"layer_types": ["conv"]}, "layer_types"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache"),
        ("lfm2", {"conv_bias": False}, r"conv\.bias', for which"),
        ("lfm2", {"is_causal": False}, "is_causal"),
        ("granite-hybrid", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite-hybrid", {"mamba_d_head": 16}, "mamba_d_head"),
        ("granite-hybrid", {"mamba_n_groups": 4}, "n_groups is 4"),
        ("granite-hybrid", {"num_experts_per_tok": 0}, "num_experts_per_tok"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "MG"}, "_pattern"),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron-h", {"sliding_window": 20}, "sliding_window"),
        ("nemotron-h-moe", {"n_shared_experts": 2}, "n_shared_experts"),
        ("jamba", {"attn_layer_offset": 3}, "attn_layer_offset"),
        ("mamba", {"rms_norm": False}, "rms_norm"),
        ("mamba", {"hidden_act": "gelu"}, "hidden_act"),
        ("mamba2", {"time_step_limit": [2, 1]}, "time_step_limit"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(edited, family, changes, message):
    with pytest.raises(SetupError, match=message):
        LLM(edited(family=family, **changes))


def test_mambas_head_is_not_rounded_since_its_logits_are_large(tiny):
    usual, exact = (LLM(tiny("mamba"), fp32_products=each) for each in (False, True))
    usual, exact = (llm._engine.executor.model.head.matrix for llm in (usual, exact))
    assert usual.format == exact.format


def test_mamba_has_a_default_length_that_can_be_raised(tiny):
    with capture_logs() as logs:
        LLM(tiny("mamba"))
    assert [log["max_model_len"] for log in logs if "max_model_len" in log] == [32768]
    assert loader_of(tiny("mamba2"), max_model_len=300_000).max_model_len == 300_000


@pytest.mark.parametrize(
    ("family", "changes", "layout", "modules"),
    [
        ("lfm2-moe", {"conv_bias": True}, "tp2 ep", "(in|out)_proj"),
        ("granite-hybrid", {}, "tp2", "(in|out)_proj"),  # one group
        ("nemotron-h-moe", {"mlp_bias": True}, "tp3", "(in|latent)_proj"),  # two share a group
        ("jamba", {}, "tp2", "(in|x|dt|out)_proj"),
        ("mamba2", {}, "tp2 pp2", "in_proj"),  # one rank has two groups, and the other one
    ],
)
def test_ranks_and_an_adapter_against_peft(tmp_path, family, changes, layout, modules):
    """The adapter is merged, since transformers multiplies by the weight of `dt_proj` itself."""
    folder = varied(tmp_path / "base", family, **changes)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=f".*{modules}")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)
    model.save_pretrained(tmp_path / "lora")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with started(folder, layout, enable_lora=True) as llm:
        loras = [LoRARequest("a", 1, tmp_path / "lora"), None]
        results = llm.generate([PROMPT] * 2, params, lora_request=loras, use_tqdm=False)
    for result, truth in zip(results, [tmp_path / "merged", folder], strict=True):
        rows = zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)
        assert_near([row[token].logprob for row, token in rows], theirs(truth))
    assert (theirs(tmp_path / "merged") - theirs(folder)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "scheme", "layout"),
    [("nemotron-h-moe", FP8_BLOCK, "tp2"), ("lfm2", W8A8, ""), ("jamba", W8A8, "")],
)
def test_a_quantized_checkpoint(tiny, tmp_path, family, scheme, layout):
    kept = ["lm_head", r"re:.*\.(gate|router)$", "re:.*mamba$"]  # the last has A_log
    widened = writers.save_compressed(tiny(family), tmp_path, scheme, ignore=kept)
    with started(tmp_path, layout, backend="reference") as llm:
        assert_near(scores(llm), writers.logprobs_of(widened))
    assert "quantization_config" in json.loads((tmp_path / "config.json").read_text())


def test_quantizing_on_load_spares_the_small_projections_of_mamba(tiny):
    llm = LLM(tiny("mamba"), quantization="int4", calibration_tokens=1024)
    mixer = llm._engine.executor.model.decoder.blocks[0].attention
    assert mixer.input.matrix.format == mixer.output.matrix.format != mixer.select.matrix.format
    assert mixer.step.matrix.format == mixer.select.matrix.format
    assert (torch.tensor(scores(llm, PROMPT)) - theirs(tiny("mamba"))).abs().median() < 0.3


@pytest.mark.parametrize("family", ["lfm2-moe", "granite-hybrid", "nemotron-h-moe", "jamba"])
def test_dummy_weights_give_finite_results(tiny, tmp_path, family):
    shutil.copytree(tiny(family), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    assert ours(tmp_path / "m", load_format="dummy").isfinite().all()
