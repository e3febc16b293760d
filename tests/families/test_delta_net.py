"""Qwen3-Next, Qwen3.5 and Kimi Linear: as they are published, and where rows are stored by head."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from llm_engine import LLM, InvalidRequest, LoRARequest, SamplingParams, SetupError
from llm_engine.models.base import find_model
from tests.families.checkpoints import asking, picture
from tests.families.test_config_keys import PROMPT, assert_as_transformers, ours, store, theirs
from tests.models import FAMILIES, randomize, save_tokenizer
from tests.parallel.ranks import settings_of, started
from tests.quantization import writers
from tests.quantization.test_published import FP8_BLOCK, W4A16_ASYM, W8A8, scores
from tests.servers import Gateway

PLAIN = {"speculative_config": "none"}


def rewrite(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - without}))
    return folder


def renamed(folder, old, new):
    def change(stored):
        moved = {name: t for name, t in stored.items() if re.search(old, name)}
        assert moved
        return dict.fromkeys(moved) | {re.sub(old, new, name): t for name, t in moved.items()}

    return store(folder, change)


def assert_near(got, expected):
    torch.testing.assert_close(torch.as_tensor(got), torch.as_tensor(expected), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    """Qwen3.5-MoE as it is published, with an image encoder and an MTP head, and its logprobs."""
    folder, text = tmp_path_factory.mktemp("wrapped"), FAMILIES["qwen3.5-moe"]().to_dict()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 72, "patch_size": 4}
    vision = sizes | {"depth": 1, "num_heads": 2, "num_position_embeddings": 16}
    torch.manual_seed(0)
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, save_original_format=False)
    save_tokenizer(folder)

    def head(stored):
        layer = "model.language_model.layers.1."
        assert {f"{layer}mlp.experts.gate_up_proj", "model.visual.blocks.0.attn.qkv.bias"} < {
            *stored
        }
        own = {
            n.replace(layer, "mtp.layers.0."): t.clone() for n, t in stored.items() if layer in n
        }
        norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
        own |= {f"mtp.{name}.weight": torch.randn(72) for name in norms}
        return own | {"mtp.fc.weight": torch.randn(72, 144)}

    rope = {"mrope_interleaved": True, **text["rope_parameters"]}
    text |= {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"}
    text |= {"full_attention_interval": 2, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
    text = {
        k: v for k, v in text.items() if k not in ("intermediate_size", "partial_rotary_factor")
    }
    rewrite(store(folder, head), text_config=text | {"rope_parameters": rope})
    ids = torch.tensor(PROMPT)
    with torch.no_grad():
        logits = model.eval()(ids[None]).logits[0, :-1]
    return folder, logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@pytest.mark.parametrize("layout", ["", "tp2"])
def test_the_text_of_a_wrapper_with_stacked_experts(wrapped, layout):
    folder, expected = wrapped
    assert_near(ours(folder, **settings_of(layout), **PLAIN), expected)


def test_a_wrapper_without_an_image_processor_serves_text_and_refuses_pictures(wrapped):
    folder, short = wrapped[0], {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    llm, question = LLM(folder, **PLAIN), [{"role": "user", "content": "Hello"}]
    (expected,) = llm.chat(question, SamplingParams(**short), use_tqdm=False)
    with pytest.raises(InvalidRequest, match="takes no images"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": picture()}})
    with Gateway(folder) as gateway:
        _, reply = gateway.ready().call("/v1/chat/completions", short | {"messages": question})
        assert reply["choices"][0]["message"]["content"] == expected.outputs[0].text
        status, reply = gateway.call("/v1/chat/completions", {"messages": asking("a", picture())})
        assert status == 400
        assert "takes only text" in reply["error"]["message"]


def test_qwen3_next_with_the_published_keys(edited):
    folder = edited(family="qwen3-next", full_attention_interval=2, use_sliding_window=False)
    expected = theirs(folder)
    older = {"rope_theta": 5e6, "rope_scaling": None, "partial_rotary_factor": 0.5}
    assert_as_transformers(rewrite(folder, {"layer_types", "rope_parameters"}, **older))
    assert (theirs(folder) - expected).abs().max() > 0.01


def test_kimi_linear_with_the_published_keys_and_names(tiny, edited):
    linear = {"head_dim": 20, "num_heads": 3, "short_conv_kernel_size": 4}
    published = {
        "linear_attn_config": linear | {"kda_layers": [1, 3], "full_attn_layers": [2]},
        "auto_map": {"AutoModelForCausalLM": "modeling_kimi.KimiLinearForCausalLM"},
        "num_experts": 12,
        "num_experts_per_token": 3,
        "num_shared_experts": 2,
        "num_expert_group": 4,
        "moe_renormalize": True,
        "first_k_dense_replace": 2,
        "model_max_length": 99,
        "head_dim": 12,
        "rope_theta": 1e4,
        "rope_scaling": None,
        "mla_use_nope": True,
        "moe_router_activation_func": "sigmoid",
        "moe_layer_freq": 1,
    }
    newer = {"layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads", "n_group"}
    newer |= {"num_local_experts", "num_experts_per_tok", "n_shared_experts", "norm_topk_prob"}
    folder = rewrite(edited(family="kimi-linear"), newer | {"max_position_embeddings"}, **published)
    assert_near(
        ours(renamed(folder, r"([01])\.block_sparse_moe", r"\1.mlp")), theirs(tiny("kimi-linear"))
    )
    assert find_model(json.loads((folder / "config.json").read_text()))[1].context_length == 99


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3-next", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3-next", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3-next", {"linear_num_key_heads": 4}, "multiple of linear_num_key_heads"),
        ("qwen3-next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("kimi-linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi-linear", {"mla_use_output_gate": True}, "mla_use_output_gate"),
        ("kimi-linear", {"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ("kimi-linear", {"linear_attn_config": {"gate_lower_bound": -5.0}}, "gate_lower_bound"),
        (
            "kimi-linear",
            {
                "layer_types": None,
                "linear_attn_config": {"kda_layers": [0, 2], "full_attn_layers": [1]},
            },
            "kda_layers",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(edited, family, changes, message):
    with pytest.raises(SetupError, match=message):
        LLM(edited(family=family, **changes))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3-next", "tp3"), ("qwen3.5", ""), ("kimi-linear", "tp2")],  # two ranks share a key head
)
@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_an_adapter_of_every_projection_against_peft(tiny, tmp_path, family, layout):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny(family))
    config = peft.LoraConfig(
        r=16,
        init_lora_weights=False,
        target_modules=r".*(attn\..*(?<!kv_b_)proj\w*|shared_expert_gate)",
        rank_pattern={"in_proj_b": 3, "b_proj": 3},
        alpha_pattern={"in_proj_a": 40, "g_a_proj": 40},
    )
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path)
    ids, params = torch.tensor(PROMPT), SamplingParams(max_tokens=1, prompt_logprobs=0)
    with torch.no_grad():
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    with started(tiny(family), layout, enable_lora=True, **PLAIN) as llm:
        loras = [LoRARequest("a", 1, tmp_path), None]
        results = llm.generate([PROMPT] * 2, params, lora_request=loras, use_tqdm=False)
    adapted, plain = (
        [row[t].logprob for row, t in zip(r.prompt_logprobs[1:], PROMPT[1:], strict=True)]
        for r in results
    )
    assert_near(adapted, expected)
    assert_near(plain, theirs(tiny(family)))


@pytest.mark.parametrize(
    ("family", "scheme", "plain", "products", "layout"),
    [
        ("qwen3-next", W4A16_ASYM, "in_proj_ba|out_proj|shared_expert.down_proj", 2, "tp2 ep"),
        ("qwen3.5-moe", FP8_BLOCK, "in_proj_[ab]", 2, ""),
        ("qwen3.5", W8A8, "nothing", 1, "pp2"),
        ("kimi-linear", FP8_BLOCK, "f_a_proj", 3, ""),
    ],
)
def test_a_checkpoint_that_leaves_small_projections_unquantized(
    tmp_path, family, scheme, plain, products, layout
):
    folder, kept = tmp_path / "packed", rf"re:.*\.({plain}|gate|shared_expert_gate)$"
    aligned = writers.save_aligned(family, tmp_path / "plain")
    widened = writers.save_compressed(aligned, folder, scheme, ignore=["lm_head", kept])
    with started(folder, layout, backend="reference", **PLAIN) as llm:
        assert_near(scores(llm), writers.logprobs_of(widened))
        executor = llm._engine.executor
        layers = (
            getattr(executor, "runner", executor).model.decoder.blocks[0].attention.inputs.layers
        )
    assert len(layers) == products
    assert layers[0].matrix.nbytes < 2 * layers[0].matrix.parameters


@pytest.mark.parametrize("family", ["qwen3-next", "qwen3.5-moe", "kimi-linear"])
def test_dummy_weights_give_finite_results(tiny, tmp_path, family):
    shutil.copytree(tiny(family), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    assert ours(tmp_path / "m", load_format="dummy").isfinite().all()
