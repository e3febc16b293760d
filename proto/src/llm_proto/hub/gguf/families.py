"""What each of llama.cpp's architectures adds to the keys that all configs share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llm_proto.hub.gguf.metadata import Metadata
from llm_proto.hub.gguf.rope import by_layer_type, rope_parameters, with_mscale

Keys = dict[str, Any]


class Family(NamedTuple):
    """A model's class and `model_type` in transformers, and its config's own keys."""

    architecture: str
    model_type: str
    keys: Keys


_SIGMOID = 2  # as an `expert_gating_func`
_WINDOW = "attention.sliding_window"
_GRANITE = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_DELTA_NET = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_INDEXER = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}


def _family(stem: str, model_type: str, *parts: Keys, **keys: Any) -> Family:
    merged = {key: value for part in (*parts, keys) for key, value in part.items()}
    return Family(f"{stem}ForCausalLM", model_type, merged)


def _llama(m: Metadata) -> Family:
    if m.get("expert_count"):
        return _family("Mixtral", "mixtral")
    if beta := m.get("attention.temperature_scale"):
        rope = with_mscale(m, 1) | {"llama_4_scaling_beta": beta}
        return _family("Ministral3", "ministral3", rope_parameters=rope)
    return _family("Llama", "llama")


def _llama4(m: Metadata) -> Family:
    is_chunked = m.get(_WINDOW) != 0
    usual = [not is_chunked or i % 4 < 3 for i in range(m.layers)]
    return _family(
        "Llama4",
        "llama4_text",
        intermediate_size=m.most("expert_feed_forward_length"),
        intermediate_size_mlp=m["feed_forward_length"],
        moe_layers=[i for i, has in enumerate(m.layers_with("ffn_gate_inp.weight")) if has],
        no_rope_layers=list(map(int, m.get("attention.rope_pattern", usual))),
        attention_chunk_size=8192 if is_chunked else None,
        use_qk_norm=m.get("expert_count") != 128,  # Maverick has none
    )


def _qwen_experts(m: Metadata) -> Keys:
    dense = [i for i, has in enumerate(m.layers_with("ffn_down.weight")) if has]
    return {"mlp_only_layers": dense, "norm_topk_prob": True}


def _delta_net(m: Metadata) -> Keys:
    return m.pick(_DELTA_NET) | {
        "linear_value_head_dim": m["ssm.inner_size"] // m["ssm.time_step_rank"],
        "layer_types": _types(m.layers_with("ssm_a"), "linear_attention"),
    }


def _phi3(m: Metadata) -> Family:
    original = m.get("rope.scaling.original_context_length")
    window = m.get(_WINDOW) or None
    return _family("Phi3", "phi3", original_max_position_embeddings=original, sliding_window=window)


def _gpt2(m: Metadata) -> Family:
    keys = {"n_inner": m.shape("ffn_up.weight")[0]}
    keys["layer_norm_epsilon"] = m["attention.layer_norm_epsilon"]
    return Family("GPT2LMHeadModel", "gpt2", keys)


def _sliding(m: Metadata, usual: int | list[bool]) -> Keys:
    """The windows. A pattern says which layers slide, or that every so manyth does not."""
    pattern = m.get(f"{_WINDOW}_pattern", usual)
    if isinstance(pattern, int):
        pattern = [(i + 1) % pattern > 0 for i in range(m.layers)]
    types = _types(pattern[: m.layers], "sliding_attention")
    return {"sliding_window": m.get(_WINDOW) or None, "layer_types": types}


def _gemma(m: Metadata, period: int, layers_of_27b: int) -> Keys:
    """The largest model scales its scores by another number than its heads' size."""
    usual = m["embedding_length"] // m["attention.head_count"]
    return _sliding(m, period) | {
        "query_pre_attn_scalar": usual if m.layers == layers_of_27b else m["attention.key_length"],
        "attn_logit_softcapping": m.get("attn_logit_softcapping"),
        "final_logit_softcapping": m.get("final_logit_softcapping"),
    }


def _gemma4(m: Metadata) -> Family:
    windows, widths = _sliding(m, 6), m.each_layer("feed_forward_length")
    kv_heads = dict(
        zip(windows["layer_types"], m.each_layer("attention.head_count_kv"), strict=True)
    )
    divisors = m.vector("rope_freqs.weight")  # huge for the frequencies that do not turn
    turning = divisors.count(1) / len(divisors)
    has_keys, has_values = (m.layers_with(f"attn_{x}.weight") for x in "kv")
    return _family(
        "Gemma4",
        "gemma4_text",
        windows,
        intermediate_size=widths[0],
        use_double_wide_mlp=widths[-1] != widths[0],
        head_dim=m["attention.key_length_swa"],
        global_head_dim=m["attention.key_length"],
        num_key_value_heads=kv_heads["sliding_attention"],
        num_global_key_value_heads=kv_heads["full_attention"],
        attention_k_eq_v=has_keys != has_values,
        num_kv_shared_layers=m.get("attention.shared_kv_layers", 0),
        hidden_size_per_layer_input=m.get("embedding_length_per_layer_input", 0),
        vocab_size_per_layer_input=(m.shape("per_layer_token_embd.weight") or [0])[0],
        enable_moe_block=bool(m.get("expert_count")),
        num_experts=m.get("expert_count") or None,
        top_k_experts=m.get("expert_used_count") or None,
        final_logit_softcapping=m.get("final_logit_softcapping"),
        rope_parameters=by_layer_type(m, rope_type="proportional", partial_rotary_factor=turning),
    )


def _gpt_oss(m: Metadata) -> Family:
    rope = {"truncate": False} | rope_parameters(m)
    return _family("GptOss", "gpt_oss", _sliding(m, 2), rope_parameters=rope)


def _granite(m: Metadata) -> Family:
    size = m["embedding_length"] // m["attention.head_count"]
    keys = {"attention_multiplier": size**-0.5} | m.pick(_GRANITE)
    has_experts = bool(m.get("expert_count"))
    if m.get("ssm.inner_size") is None and not m.has("ffn_up_shexp.weight"):
        return _family(
            *(("GraniteMoe", "granitemoe") if has_experts else ("Granite", "granite")), keys
        )
    shared = m.shape("ffn_down_shexp.weight") or m.shape("ffn_down.weight") or [0]
    if m.has("ssm_a"):
        keys |= _mamba_mixer(
            m, "mamba_d_state", "mamba_d_conv", "mamba_proj_bias", "mamba_conv_bias"
        )
        keys |= {"mamba_n_heads": m["ssm.time_step_rank"], "mamba_n_groups": m["ssm.group_count"]}
    return _family(
        "GraniteMoeHybrid",
        "granitemoehybrid",
        keys,
        layer_types=_types(m.layers_with("ssm_a"), "linear_attention"),
        position_embedding_type="rope" if m.get("rope.scaling.finetuned", True) else "nope",
        num_local_experts=m.get("expert_count", 0),
        shared_intermediate_size=shared[-1],
    )


def _deepseek_experts(m: Metadata) -> Keys:
    groups = m.get("expert_group_count") or 1
    return {
        "n_routed_experts": m["expert_count"],
        "n_shared_experts": m.get("expert_shared_count", 0),
        "first_k_dense_replace": m.get("leading_dense_block_count", 0),
        "n_group": groups,
        "topk_group": min(m.get("expert_group_used_count") or groups, groups),
        "norm_topk_prob": m.get("expert_weights_norm", False),
        "routed_scaling_factor": m.get("expert_weights_scale") or 1.0,
    }


def _latent(m: Metadata) -> Keys:
    """The keys of latent attention, with DeepSeek's experts. Early files have no keys of `_mla`."""
    if m.get("attention.temperature_scale"):
        raise m.refusal("latent attention with a temperature is not supported")
    key, value = (
        m.get(f"attention.{x}_length_mla") or m[f"attention.{x}_length"] for x in ("key", "value")
    )
    return _deepseek_experts(m) | {
        "q_lora_rank": m.get("attention.q_lora_rank") or None,
        "kv_lora_rank": m["attention.kv_lora_rank"],
        "qk_nope_head_dim": key - m["rope.dimension_count"],
        "qk_rope_head_dim": m["rope.dimension_count"],
        "v_head_dim": value,
        "attention_bias": m.has("attn_kv_a_mqa.bias"),
        "partial_rotary_factor": None,
        "rope_parameters": with_mscale(m, 0.1),
    }


def _deepseek(m: Metadata) -> Family:
    if m.get("expert_gating_func") == _SIGMOID or m.has("exp_probs_b.bias"):
        return _family("DeepseekV3", "deepseek_v3", _latent(m))
    return _family("DeepseekV2", "deepseek_v2", _latent(m), topk_method="group_limited_greedy")


def _glm_dsa(m: Metadata) -> Family:
    own = m.get("attention.indexer.types") or m.layers_with("indexer.proj.weight")
    types = _types(own[: m.layers], "full", "shared")
    return _family("GlmMoeDsa", "glm_moe_dsa", _latent(m), m.pick(_INDEXER), indexer_types=types)


def _kimi_linear(m: Metadata) -> Family:
    return _family(
        "KimiLinear",
        "kimi_linear",
        _latent(m),
        norm_topk_prob=True,
        layer_types=_types(m.layers_with("ssm_a"), "linear_attention"),
        linear_head_dim=m["kda.head_dim"],
        linear_num_heads=m.shape("ssm_beta.weight")[0],
        linear_conv_kernel_dim=m["ssm.conv_kernel"],
    )


def _mimo(m: Metadata) -> Family:
    windows = _sliding(m, 6)
    kv_heads = dict(
        zip(windows["layer_types"], m.each_layer("attention.head_count_kv"), strict=True)
    )
    sinks = dict(zip(windows["layer_types"], m.layers_with("attn_sinks.weight"), strict=True))
    return _family(
        "MiMoV2Flash",
        "mimo_v2_flash",
        _deepseek_experts(m),
        windows,
        norm_topk_prob=True,
        moe_layer_freq=list(map(int, m.layers_with("ffn_gate_inp.weight"))),
        num_key_value_heads=kv_heads["full_attention"],
        swa_num_key_value_heads=kv_heads["sliding_attention"],
        v_head_dim=m["attention.value_length"],
        attention_value_scale=m.get("attention.value_scale"),
        add_full_attention_sink_bias=sinks["full_attention"],
        add_swa_attention_sink_bias=sinks["sliding_attention"],
        rope_parameters=by_layer_type(m),
    )


def _laguna(m: Metadata) -> Family:
    size, heads = m["attention.key_length"], m.each_layer("attention.head_count")
    ropes = by_layer_type(m)
    for rope, key in zip(ropes.values(), ("dimension_count", "dimension_count_swa"), strict=True):
        rope["partial_rotary_factor"] = m.get(f"rope.{key}", size) / size
    slides = [bool(m.get(_WINDOW)) and i % 4 > 0 for i in range(m.layers)]
    return _family(
        "Laguna",
        "laguna",
        _sliding(m, slides),
        rope_parameters=ropes,
        num_attention_heads_per_layer=heads,
        gating="per-head" if m.shape("attn_gate.weight")[0] == heads[0] else "per-element",
        mlp_layer_types=_types(m.layers_with("ffn_down.weight"), "dense", "sparse"),
        num_experts=m["expert_count"],
        shared_expert_intermediate_size=m["expert_shared_feed_forward_length"],
        moe_routed_scaling_factor=m.get("expert_weights_scale") or 1.0,
    )


def _lfm2(m: Metadata) -> Family:
    keys = {
        "layer_types": _types(m.layers_with("shortconv.conv.weight"), "conv"),
        "conv_L_cache": m["shortconv.l_cache"],
        "conv_bias": m.has("shortconv.conv.bias"),
    }
    if not m.get("expert_count"):
        return _family("Lfm2", "lfm2", keys, block_auto_adjust_ff_dim=False)
    return _family(
        "Lfm2Moe",
        "lfm2_moe",
        keys,
        num_experts=m["expert_count"],
        num_dense_layers=m.get("leading_dense_block_count", 0),
        use_expert_bias=m.has("exp_probs_b.bias"),
        routed_scaling_factor=m.get("expert_weights_scale") or 1.0,
    )


def _mamba_mixer(m: Metadata, state: str, kernel: str, bias: str, conv_bias: str) -> Keys:
    """The sizes of a Mamba mixer, under a family's names for them."""
    return {
        state: m["ssm.state_size"],
        kernel: m["ssm.conv_kernel"],
        bias: m.has("ssm_in.bias"),
        conv_bias: m.has("ssm_conv1d.bias"),
        "mamba_expand": m["ssm.inner_size"] // m["embedding_length"],
    }


def _backbone(m: Metadata, state: str = "state_size") -> Keys:
    eps = m.get("attention.layer_norm_rms_epsilon") or m["attention.layer_norm_epsilon"]
    keys = _mamba_mixer(m, state, "conv_kernel", "use_bias", "use_conv_bias")
    return keys | {"layer_norm_epsilon": eps}


def _mamba(m: Metadata) -> Family:
    if m.get("ssm.dt_b_c_rms"):
        raise m.refusal("FalconMamba is not supported")
    keys = {"intermediate_size": m["ssm.inner_size"], "time_step_rank": m["ssm.time_step_rank"]}
    return _family("Mamba", "mamba", _backbone(m), keys)


def _mamba2_heads(m: Metadata, prefix: str = "") -> Keys:
    heads = m["ssm.time_step_rank"]
    sizes = {f"{prefix}num_heads": heads, f"{prefix}head_dim": m["ssm.inner_size"] // heads}
    return sizes | {"n_groups": m["ssm.group_count"]}


def _nemotron_h(m: Metadata) -> Family:
    marks = {"M": "ssm_a", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    layers = {letter: m.layers_with(tensor) for letter, tensor in marks.items()}
    letters = (next((x for x in marks if layers[x][i]), "-") for i in range(m.layers))
    keys = _backbone(m, "ssm_state_size") | _mamba2_heads(m, "mamba_")
    if m.has("ffn_gate_inp.weight"):
        keys |= _deepseek_experts(m) | {"moe_latent_size": m.get("moe_latent_size") or None}
        keys["moe_shared_expert_intermediate_size"] = m["expert_shared_feed_forward_length"]
    if m.has("ffn_down.weight"):
        keys["intermediate_size"] = m.shape("ffn_down.weight")[-1]
    return _family("NemotronH", "nemotron_h", keys, hybrid_override_pattern="".join(letters))


def _jamba(m: Metadata) -> Family:
    keys = _mamba_mixer(m, "mamba_d_state", "mamba_d_conv", "mamba_proj_bias", "mamba_conv_bias")
    for kind, tensor in (("attn", "attn_output.weight"), ("expert", "ffn_gate_inp.weight")):
        first, second, *_ = *(i for i, has in enumerate(m.layers_with(tensor)) if has), None, None
        keys[f"{kind}_layer_offset"] = first or 0
        keys[f"{kind}_layer_period"] = m.layers if second is None else second - (first or 0)
    return _family("Jamba", "jamba", keys, mamba_dt_rank=m["ssm.time_step_rank"])


def _types(marked: list[bool], kind: str, other: str = "full_attention") -> list[str]:
    return [kind if is_marked else other for is_marked in marked]


_BUILDERS: dict[str, Callable[[Metadata], Family]] = {
    "llama mistral3": _llama,
    "llama4": _llama4,
    "qwen2 qwen2vl": lambda m: _family("Qwen2", "qwen2"),
    "qwen3 qwen3vl": lambda m: _family("Qwen3", "qwen3"),
    "qwen3moe qwen3vlmoe": lambda m: _family("Qwen3Moe", "qwen3_moe", _qwen_experts(m)),
    "qwen3next": lambda m: _family("Qwen3Next", "qwen3_next", _delta_net(m), _qwen_experts(m)),
    "qwen35": lambda m: _family("Qwen3_5", "qwen3_5_text", _delta_net(m)),
    "qwen35moe": lambda m: _family("Qwen3_5Moe", "qwen3_5_moe_text", _delta_net(m)),
    "phi3": _phi3,
    "gpt2": _gpt2,
    "gemma2": lambda m: _family("Gemma2", "gemma2", _gemma(m, 2, 46)),
    "gemma3": lambda m: _family(
        "Gemma3", "gemma3_text", _gemma(m, 6, 62), rope_parameters=by_layer_type(m)
    ),
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite granitemoe granitehybrid": _granite,
    "deepseek2": _deepseek,
    "deepseek32": lambda m: _family("DeepseekV32", "deepseek_v32", _latent(m), m.pick(_INDEXER)),
    "glm-dsa": _glm_dsa,
    "glm4moe": lambda m: _family(
        "Glm4Moe", "glm4_moe", _deepseek_experts(m), use_qk_norm=m.has("attn_q_norm.weight")
    ),
    "minimax-m2": lambda m: _family("MiniMaxM2", "minimax_m2"),
    "mimo2": _mimo,
    "laguna": _laguna,
    "kimi-linear": _kimi_linear,
    "lfm2 lfm2moe": _lfm2,
    "mamba": _mamba,
    "mamba2": lambda m: _family("Mamba2", "mamba2", _backbone(m), _mamba2_heads(m)),
    "nemotron_h nemotron_h_moe": _nemotron_h,
    "jamba": _jamba,
}
# By `general.architecture`.
FAMILIES = {name: build for names, build in _BUILDERS.items() for name in names.split()}
