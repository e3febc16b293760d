"""What transformers takes from a checkpoint is honoured, or refused by name."""

import dataclasses
import json

import msgspec
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from llm_engine import LLM, InvalidRequest, SamplingParams, SetupError
from llm_engine.models.base import installed_model
from tests.families.test_decoders import saved
from tests.models import LLAMA, random_prompts

PROMPT = random_prompts([60])[0]
TABLES = {"qwen3": "model.embed_tokens.weight", "gpt2": "transformer.wte.weight"}
TABLES["gemma3"] = TABLES["qwen3"]


def theirs(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    ids = torch.tensor(PROMPT)
    with torch.no_grad():
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def ours(folder, **settings):
    llm = LLM(folder, dtype="float32", **settings)
    (result,) = llm.generate(
        [PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
    )
    llm.close()
    entries = zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)
    return torch.tensor([entry[token].logprob for entry, token in entries])


def assert_as_transformers(folder, unlike=None, **settings):
    expected = theirs(folder)
    torch.testing.assert_close(ours(folder, **settings), expected, atol=1e-3, rtol=0)
    assert unlike is None or (theirs(unlike) - expected).abs().max() > 0.01


def store(folder, change):
    """`change` gives tensors to add, or None for those to remove."""
    tensors = load_file(folder / "model.safetensors")
    kept = {name: t for name, t in (tensors | change(tensors)).items() if t is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


LONGROPE = {"short_factor": [3.0] * 6, "long_factor": [9.0] * 6, "partial_rotary_factor": 0.75}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("mistral", {"model_type": "llama"}),
        ("phi3", {"rope_parameters": {"type": "yarn", **LONGROPE}}),
        ("phi3", {"sliding_window": 20}),
        ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"num_attention_heads": 1}),
        ("qwen3-moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 20}),
        ("qwen3", {"rope_scaling": {"type": "linear", "factor": 4.0}, "hidden_act": "swish"}),
        (
            "gemma3",
            {
                "rope_scaling": {"rope_type": "linear", "factor": 2.0},
                "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 50.0}},
            },
        ),
    ],
)
def test_keys_that_change_the_result(tiny, edited, family, changes):
    assert_as_transformers(edited(family=family, **changes), unlike=tiny(family))


def test_qwen2_has_the_same_biases_whatever_its_config_says(edited):
    assert_as_transformers(edited(family="qwen2", attention_bias=True))


def test_the_exact_gelu_in_gpt2(tiny, edited):
    """The two differ by little, so it need only be much nearer to its own."""
    folder = edited(family="gpt2", activation_function="gelu")
    got = ours(folder)
    assert (got - theirs(folder)).norm() < 0.2 * (got - theirs(tiny("gpt2"))).norm()


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "phi3"),
        *("gpt_oss", "gemma2", "gemma4_text", "gemma4_unified_text", "mimo_v2_flash"),
        *("deepseek_v32", "glm_moe_dsa", "glm4_moe_lite"),
        *("granite", "granitemoe", "gpt2", "bert", "roberta", "qwen2_5_vl_text"),
        *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "kimi_linear"),
    ],
)
def test_absent_keys_have_the_defaults_of_transformers(model_type):
    named = {"architectures": ["LlamaModel"], "model_type": model_type.removesuffix("_text")}
    fields = msgspec.structs.fields(installed_model(named).config_type)
    own = {field.name: field.default for field in fields if not field.required}
    known = dataclasses.fields(transformers.CONFIG_MAPPING[model_type])
    expected = {f.name: f.default for f in known if f.name in own}
    assert len(expected) > 4
    assert {name: own[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {"full_attention": {"factor": 2}}}, "full_attention"),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("qwen3", {"model_type": "own", "auto_map": {"AutoModel": "a.B"}}, "--trust-remote-code"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("llama", {"mlp_bias": False}, r"tensor 'model.layers.0.mlp.down_proj.bias', for which"),
        ("qwen3", {"model_type": "llama"}, r"tensor 'model.layers.0.self_attn.k_norm.weight'"),
        ("deepseek2", {"is_causal": False}, "is_causal.*latent"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("modernbert", {"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_the_rest_is_refused_by_name(edited, family, changes, message):
    with pytest.raises(SetupError, match=message):
        LLM(edited(family=family, **changes))


def test_an_image_model_must_have_the_text_model_that_it_is_built_with(tiny, edited):
    text = json.loads((tiny("idefics3") / "config.json").read_text())["text_config"]
    with pytest.raises(SetupError, match="model_type"):
        LLM(edited(family="idefics3", text_config=text | {"model_type": "granite"}))


def test_tensors_that_change_nothing_may_be_left_over(edited):
    spare = {
        "model.layers.0.mlp.up_proj.bias": torch.zeros(100),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "v_head.summary.weight": torch.ones(1, 72),
    }
    folder = edited(family="qwen3", num_hidden_layers=1, layer_types=None)
    assert_as_transformers(store(folder, lambda _: spare))


def test_an_adapter_beside_the_weights_is_not_passed_over(edited):
    folder = edited()
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match=r"adapter_config\.json.*--lora-modules"):
        LLM(folder)
    LLM(folder, enable_lora=True)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("gemma3", {}), ("qwen3", {"pipeline_parallel_size": 2})],
)
def test_a_stored_head_that_differs_wins_over_tying(edited, family, settings):
    folder = edited(family=family, tie_word_embeddings=True)
    tied = theirs(store(folder, lambda _: {"lm_head.weight": None}))
    store(folder, lambda stored: {"lm_head.weight": stored[TABLES[family]].flip(0)})
    assert (theirs(folder) - tied).abs().max() > 0.1
    assert_as_transformers(folder, **settings)


def test_it_wins_when_quantized_and_if_only_its_last_weight_differs(edited):
    def head_of(stored):
        head = stored[TABLES["qwen3"]].clone()
        head[-1, -1] += 1
        return {"lm_head.weight": head}

    folder = store(edited(family="qwen3", tie_word_embeddings=True), head_of)
    model = LLM(folder, quantization="int8")._engine.executor.model
    assert model.head is not model.embedding


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize("keeps_table", [True, False])
def test_a_head_that_is_the_embedding_is_kept_once(edited, family, keeps_table):
    def weight_bytes():
        with capture_logs() as logs:
            model = LLM(folder)._engine.executor.model
        assert model.head is model.embedding
        return next(line["weight_bytes"] for line in logs if line["event"] == "model loaded")

    folder, table = edited(family=family, tie_word_embeddings=True), TABLES[family]
    store(folder, lambda _: {"lm_head.weight": None})
    before = weight_bytes()
    store(folder, lambda stored: {"lm_head.weight": stored[table].clone()})
    store(folder, lambda _: {} if keeps_table else {table: None})
    assert weight_bytes() == before
    assert_as_transformers(folder)


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("qwen2", {"is_causal": False}, {"max_num_batched_tokens": 16}),
        ("qwen3", {"is_causal": False}, {"backend": "reference"}),
        ("qwen3", {"is_causal": False}, {"model_impl": "transformers"}),
        ("mistral", {"is_causal": False, "sliding_window": 9}, {}),
        ("gemma3", {"use_bidirectional_attention": True, "sliding_window": 18}, {}),
    ],
)
def test_a_decoder_that_attends_both_ways_only_embeds(tiny, edited, family, changes, settings):
    def expected(folder, prompt):
        with torch.no_grad():
            states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([prompt]))[0]
        return torch.nn.functional.normalize(states[0, -1], dim=0).numpy()

    folder = edited(family=family, **changes)
    llm = LLM(folder, dtype="float32", **settings)
    for prompt in (PROMPT[:34], PROMPT):  # the second must not reuse the first one's KV
        (result,) = llm.embed([prompt], use_tqdm=False)
        np.testing.assert_allclose(result.outputs.embedding, expected(folder, prompt), atol=1e-4)
    assert np.abs(expected(tiny(family), PROMPT) - result.outputs.embedding).max() > 0.005
    with pytest.raises(InvalidRequest, match="only embeddings"):
        llm.generate("a")
    with pytest.raises(SetupError, match=r"--runner generate .*is_causal"):
        LLM(folder, runner="generate")


def test_transformers_path_needs_each_input_to_fit_in_a_window_that_goes_both_ways(edited):
    with pytest.raises(SetupError, match=r"sliding_window.*Use --max-model-len 37"):
        LLM(edited(family="mistral", is_causal=False), model_impl="transformers")


def test_trusted_code_wins_over_the_family_that_it_redefines(tiny, edited, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    folder = edited(family="qwen3", auto_map={"AutoModelForCausalLM": "bent.Qwen3ForCausalLM"})
    (folder / "bent.py").write_text(
        "import transformers\n"
        "class Qwen3ForCausalLM(transformers.Qwen3ForCausalLM):\n"
        "    config_class = None\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model.layers[0].self_attn.scaling = 1.0\n"
    )
    with capture_logs() as logs:
        plain = ours(folder)
    assert any("auto_map" in line["event"] for line in logs)
    torch.testing.assert_close(plain, theirs(tiny("qwen3")), atol=1e-3, rtol=0)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.register", lambda *_, **__: None)
    bent = theirs(folder, trust_remote_code=True)
    assert (bent - plain).abs().max() > 0.1
    torch.testing.assert_close(ours(folder, trust_remote_code=True), bent, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        lambda: transformers.PhimoeConfig(**LLAMA, num_local_experts=4, sliding_window=20),
        lambda: transformers.Qwen2MoeConfig(
            **LLAMA,
            num_experts=4,
            moe_intermediate_size=8,
            shared_expert_intermediate_size=8,
            use_sliding_window=True,
            sliding_window=20,
        ),
    ],
)
def test_transformers_path_has_the_windows_that_are_only_in_a_mask(tmp_path, config):
    folder = saved(config(), tmp_path)
    assert_as_transformers(folder)
    assert (theirs(folder) - theirs(folder, sliding_window=1000)).abs().max() > 0.01


def test_transformers_path_refuses_a_model_that_relates_rows_by_itself(tiny, monkeypatch):
    mlp = transformers.models.qwen3.modeling_qwen3.Qwen3MLP
    monkeypatch.setattr(mlp, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(SetupError, match="order of rows"):
        LLM(tiny("qwen3"), model_impl="transformers")


def test_and_one_whose_attention_is_not_given_the_cache(tiny, monkeypatch):
    layer = transformers.models.qwen3.modeling_qwen3.Qwen3DecoderLayer
    forward = layer.forward

    def dropping(self, *arguments, paged, **options):
        return forward(self, *arguments, **options)

    monkeypatch.setattr(layer, "forward", dropping)
    with pytest.raises(SetupError, match="Qwen3Attention is not supported"):
        LLM(tiny("qwen3"), model_impl="transformers")


def test_gemma_4_that_attends_both_ways_has_the_window_of_transformers(edited):
    folder = edited(family="gemma4-moe", use_bidirectional_attention="all", sliding_window=12)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).model
    with torch.no_grad():
        state = model(torch.tensor([PROMPT]), use_cache=False).last_hidden_state[0, -1]
    (result,) = LLM(folder, dtype="float32").embed([PROMPT], use_tqdm=False)
    np.testing.assert_allclose(result.outputs.embedding, state / state.norm(), atol=1e-4)
