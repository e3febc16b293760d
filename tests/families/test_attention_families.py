"""gpt-oss, Gemma 2, Gemma 4 and MiMo: as they are published, on ranks, adapted and quantized."""

import json
import shutil

import pytest
import torch
import transformers
from structlog.testing import capture_logs

from llm_engine import LLM, LoRARequest, SamplingParams, SetupError
from llm_engine.models.loading import ModelLoader
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.planning.profile import ModelProfile
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from llm_text.tool_parsers.registry import load_tool_parser
from tests.engine.test_same_tokens import bits, run
from tests.families.test_config_keys import PROMPT, assert_as_transformers, ours, store, theirs
from tests.families.test_delta_net import PLAIN, assert_near, rewrite
from tests.hybrids import test_lora as lora
from tests.models import ATTENTION_VARIANTS, EOS, FAMILIES, randomize, save_tokenizer
from tests.parallel.ranks import settings_of, started
from tests.parallel.test_layouts import LOOP, LOOPING, NGRAM
from tests.quantization import writers
from tests.quantization.test_engine import distance, scores
from tests.quantization.test_published import FP8_DYNAMIC
from tests.servers import Gateway
from tests.text.test_tool_formats import REAL

SLIDING, FULL = "sliding_attention", "full_attention"
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "experts_per_token": 4,
    "layer_types": [SLIDING, FULL] * 12,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "swiglu_limit": 7.0,
}
GEMMA4_E2B = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
    "num_experts": None,
    "use_bidirectional_attention": None,
}


def loader_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return ModelLoader(ModelFiles(str(folder)), EngineSettings())


@pytest.mark.parametrize(
    ("config", "token_bytes"), [(GPT_OSS_20B, 12 * 2 * 8 * 64 * 2), (GEMMA4_E2B, 3 * 2 * 512 * 2)]
)
def test_a_published_config_has_the_weights_and_the_kv_that_it_should(
    tmp_path, config, token_bytes
):
    (stage,) = ModelProfile(loader_of(config, tmp_path)).stages(ParallelConfig())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    assert stage.parameters == pytest.approx(model.num_parameters(), rel=1e-5)
    assert all(layer.dense < 1.01 * layer.work for layer in stage.layers)  # with no table
    assert stage.kv_bytes(9000) - stage.kv_bytes(8000) == 1000 * token_bytes


def test_layers_that_share_kv_stay_in_one_stage(tmp_path):
    profile = ModelProfile(loader_of(GEMMA4_E2B, tmp_path))
    stages = profile.stages(ParallelConfig(pipeline=2))
    assert [sum(stage.layers.values()) for stage in stages] == [13, 22]
    with pytest.raises(SetupError, match=r"--pipeline-parallel-size is 15, .* only 14 layers that"):
        profile.stages(ParallelConfig(pipeline=15))


def test_gemma4_as_it_is_published(tmp_path):
    """It is wrapped, has its heads in other keys, and stores K and V for layers that share them."""
    text = FAMILIES["gemma4"]().to_dict() | {"pad_token_id": 5}
    marks = {"image_token_id": PROMPT[20], "audio_token_id": 290, "video_token_id": 291}
    torch.manual_seed(0)
    config = transformers.Gemma4Config(text_config=text, **marks)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    table = model.get_input_embeddings().weight.data
    table[PROMPT[20]] = table[5]  # a picture would take its place
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)

    def spare(stored):
        own, shared = (f"model.language_model.layers.{i}.self_attn." for i in (1, 3))
        names = "k_proj.weight", "v_proj.weight", "k_norm.weight"
        return {shared + name: stored[own + name].clone() for name in names}

    del text["per_layer_config"]
    text |= {"global_head_dim": 32, "num_global_key_value_heads": None}
    expected = theirs(rewrite(store(tmp_path, spare), text_config=text))
    assert_near(ours(tmp_path, **PLAIN), expected)
    assert_near(ours(tmp_path, **settings_of("tp2 pp2"), **PLAIN), expected)


def test_the_published_keys_of_global_heads(tiny, edited):
    folder = edited(family="gemma4-moe", global_head_dim=32, num_global_key_value_heads=1)
    assert_near(ours(rewrite(folder, {"per_layer_config"})), theirs(tiny("gemma4-moe")))


def test_the_published_keys_of_mimo(tiny, edited):
    published = {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 1],
        "sliding_window": 36,
        "sliding_window_size": 36,
        "attention_chunk_size": 36,
        "layernorm_epsilon": 1e-5,
        "rope_theta": 5000000,
        "swa_rope_theta": 10000,
        "partial_rotary_factor": 0.334,
        "swa_num_key_value_heads": 2,
        "n_shared_experts": None,
        "routed_scaling_factor": None,
        "auto_map": {"AutoModelForCausalLM": "modeling_mimo_v2_flash.MiMoV2FlashForCausalLM"},
    }
    own = {"layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps"}
    folder = rewrite(edited(family="mimo", **published), own)
    assert_near(ours(folder), theirs(tiny("mimo")))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma4", {"rms_norm_eps": 0.3}),  # on which its scales act, in place of on the stream
        ("gpt-oss", {"rope_parameters": None, "layer_types": [FULL, SLIDING]}),
        ("mimo", {"attention_value_scale": None, "routed_scaling_factor": 2.0}),
    ],
)
def test_keys_that_change_the_result(tiny, edited, family, changes):
    assert_as_transformers(edited(family=family, **changes), unlike=tiny(family))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config"),
        ("gemma4", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("gemma4", {"enable_moe_block": True}, "num_experts"),
        ("mimo", {"hybrid_layer_pattern": [0]}, "hybrid_layer_pattern"),
    ],
)
def test_the_rest_is_refused_by_name(edited, family, changes, message):
    with pytest.raises(SetupError, match=message):
        LLM(edited(family=family, **changes))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt-oss", "tp2"),
        ("gpt-oss", "dcp2 ep"),
        ("gemma4-moe", "tp2"),
        ("gemma4", "dcp2"),
        ("mimo", "tp2"),
    ],
)
def test_ranks_count_each_bias_and_sink_once(tiny, family, layout):
    assert_as_transformers(tiny(family), **settings_of(layout), **PLAIN)


def test_per_layer_embeddings_reach_a_later_stage_under_load(tiny):
    with started(tiny("gemma4"), **PLAIN) as one:
        expected = bits([*run(one), *run(one, LOOP, LOOPING)])
    with started(tiny("gemma4"), "pp2", speculative_config=NGRAM, max_num_batched_tokens=50) as llm:
        assert bits([*run(llm), *run(llm, LOOP, LOOPING)]) == expected


@pytest.mark.parametrize("family", ["gpt-oss", "gemma4", "gemma4-moe", "mimo"])
def test_an_adapter_of_every_linear_layer_of_the_blocks(tiny, tmp_path, family):
    targets = r".*layers\.\d+\.(self_attn\..*|mlp\.\w+_proj|per_layer_\w+|router\.proj)(?<!norm)"
    merged = lora.adapt(tiny(family), tmp_path, targets)
    with started(tiny(family), enable_lora=True) as llm:
        adapted, plain = (r.outputs[0] for r in lora.run(llm, LoRARequest("a", 1, tmp_path), None))
    with torch.no_grad():
        logits = merged(torch.tensor([lora.PROMPT + adapted.token_ids])).logits[0, 69:-1]
    expected = float(logits.log_softmax(-1).amax(-1).sum())
    assert adapted.cumulative_logprob == pytest.approx(expected, abs=1e-3)
    assert plain.cumulative_logprob != pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("family", ["gpt-oss", "gemma4", "gemma4-moe"])
def test_weights_that_are_rounded_on_load(tiny, family):
    rounded = scores(LLM(tiny(family), quantization="int8"))
    assert 0 < distance(rounded, scores(LLM(tiny(family)))) < 0.1


@pytest.mark.parametrize(("family", "is_calibrated"), [("gemma4-moe", True), ("gemma4", False)])
def test_int4_is_calibrated_where_a_layer_can_run_alone(tiny, family, is_calibrated):
    with capture_logs() as logs:
        LLM(tiny(family), quantization="int4", calibration_tokens=64)
    assert any(line["event"] == "int4 weights are calibrated" for line in logs) == is_calibrated
    assert any("cannot run alone" in line.get("cause", "") for line in logs) != is_calibrated


def test_a_copy_that_drafts_takes_the_tables_of_the_layers(tiny):
    executor = LLM(tiny("gemma4"), speculative_config={"method": "self_draft"})._engine.executor
    copy = executor._verifier.drafter._network._copy
    for own, drafting in zip(executor.model.decoder.blocks, copy.decoder.blocks, strict=True):
        assert own.table is drafting.table is not None


def test_gemma4_in_published_fp8(tiny, tmp_path):
    widened = writers.save_compressed(tiny("gemma4"), tmp_path, FP8_DYNAMIC, ignore=["lm_head"])
    assert_near(ours(tmp_path, fp32_products=True), theirs(widened))


@pytest.mark.parametrize("family", ATTENTION_VARIANTS)
def test_dummy_weights(tiny, tmp_path, family):
    shutil.copytree(tiny(family), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    (result,) = run(LLM(tmp_path / "m", load_format="dummy"), [PROMPT], params)
    assert len(result.outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("family", "template", "name", "stop"),
    [
        ("gpt-oss", "gptoss", "openai", "<|return|>"),
        ("gemma4", "gemma4", "gemma4", "<|tool_response>"),
    ],
)
def test_a_gateway_finds_its_tool_format_and_its_stops(edited, family, template, name, stop):
    folder, parser = edited(family=family), load_tool_parser(name)
    marks = sorted({*parser.markers, *parser.stop_markers, "<|channel>", "<channel|>"})
    source = "{% set bos_token = '' %}" + (REAL / f"{template}.jinja").read_text()
    save_tokenizer(folder, source, marks)
    schema = {"type": "object", "properties": {"a": {"enum": ["yes"]}}, "required": ["a"]}
    function = {"name": "run", "description": "Runs.", "parameters": schema, "strict": True}
    tools = [{"type": "function", "function": function}]
    eager = {str(EOS + 1 + i): 100 if mark == stop else 50 for i, mark in enumerate(marks)}
    body = {"messages": [{"role": "user", "content": "Go."}], "temperature": 0, "logit_bias": eager}
    with Gateway(folder) as gateway:
        _, reply = gateway.ready().call("/v1/chat/completions", body)
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert reply["usage"]["completion_tokens"] == 1
        body |= {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "run"}}}
        _, reply = gateway.call("/v1/chat/completions", body | {"max_tokens": 150})
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "run",
        {"a": "yes"},
    )
