"""The name that each of llama.cpp's tensors has in the checkpoint that it was converted from.

`gguf.tensor_mapping` goes the other way, from many names to one, and knows no families.
"""

import re
from dataclasses import dataclass, field

Names = dict[str, str]


def _mlp(module: str, kind: str = "", parts: str = "gate_proj up_proj down_proj") -> Names:
    pairs = zip(("gate", "up", "down"), parts.split(), strict=True)
    return {f"ffn_{role}{kind}": f"{module}.{part}" for role, part in pairs}


def _mixture(
    module: str, parts: str = "gate_proj up_proj down_proj", router: str = "gate"
) -> Names:
    return {
        "ffn_gate_inp": f"{module}.{router}",
        "exp_probs_b.bias": f"{module}.{router}.e_score_correction_bias",
        **_mlp(f"{module}.experts.#", "_exps", parts),
        **_mlp(f"{module}.shared_experts", "_shexp"),
    }


def _under(module: str, **names: str) -> Names:
    return {theirs: f"{module}.{ours}" for theirs, ours in names.items()}


def _attention(module: str) -> Names:
    return _under(module, attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj")


def _mamba(module: str, dt: str = "dt_bias") -> Names:
    linear = _under(module, ssm_in="in_proj", ssm_x="x_proj", ssm_dt="dt_proj", ssm_out="out_proj")
    norms = {f"ssm_{x}_norm": f"{module}.{x}_layernorm" for x in ("dt", "b", "c")}
    rest = _under(module, ssm_conv1d="conv1d", ssm_a="A_log", ssm_d="D", ssm_norm="norm")
    return linear | norms | rest | {"ssm_dt.bias": f"{module}.{dt}"}


_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **_attention("self_attn"),
    **_under("self_attn", attn_q_norm="q_norm", attn_k_norm="k_norm", attn_gate="g_proj"),
    **_under("self_attn", attn_q_a="q_a_proj", attn_q_b="q_b_proj", attn_kv_b="kv_b_proj"),
    **_under("self_attn", attn_q_a_norm="q_a_layernorm", attn_kv_a_norm="kv_a_layernorm"),
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_sinks.weight": "self_attn.sinks",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **_mlp("mlp"),
    **_mixture("mlp"),
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}


@dataclass(frozen=True)
class Layout:
    """How a family's tensors differ from Llama's.

    A name without `.weight` or `.bias` stands for both. `#` is an expert's number. Tensors that get
    one name are joined by rows, in the order in which they are listed here.
    """

    layer: Names = field(default_factory=dict)
    top: Names = field(default_factory=dict)
    layers: str = "model.layers"
    head: Names = field(default_factory=dict)  # by a pattern for the start of a name in its layer
    pairs_rotary: bool = False  # the converter puts the halves of a query or key head in pairs
    adds_one: bool = False  # and adds 1 to zero-centered norms
    tiles_values: bool = False  # and orders a delta net's value heads by their place in a key head

    def __post_init__(self) -> None:
        inherited = {theirs: ours for theirs, ours in _LAYER.items() if theirs not in self.layer}
        object.__setattr__(self, "layer", inherited | self.layer)
        object.__setattr__(self, "top", _TOP | self.top)

    def in_head(self, name: str, layer: int) -> str:
        """The whole name of a tensor of the MTP head, which a file has as one more layer."""
        for pattern, start in self.head.items():
            if match := re.match(pattern, name):
                return start + name[match.end() :]
        return f"{self.layers}.{layer}.{name}"


_W123 = "w1 w3 w2"
_LLAMA = Layout(pairs_rotary=True)
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = {
    **{f"post_ffw_norm_{i}": f"post_feedforward_layernorm_{i}" for i in (1, 2)},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **_mlp("experts.#", "_exps"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_PER_LAYER = _under(
    "model",
    per_layer_token_embd="embed_tokens_per_layer",
    per_layer_model_proj="per_layer_model_projection",
    per_layer_proj_norm="per_layer_projection_norm",
)
_FUSED = "input_linear input_linear output_linear"
_GRANITE_MOE = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    **_mlp("block_sparse_moe", "_exps", _FUSED),
}
_DELTA_NET = {
    **_mamba("linear_attn"),
    **_mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN_HEAD = {
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "shared_head.": "mtp.",
    "": "mtp.layers.0.",
}
_QWEN35 = Layout(
    _DELTA_NET
    | _under("linear_attn", attn_qkv="in_proj_qkv", attn_gate="in_proj_z")
    | _under("linear_attn", ssm_alpha="in_proj_a", ssm_beta="in_proj_b"),
    head=_QWEN_HEAD,
    adds_one=True,
    tiles_values=True,
)
_LFM2 = Layout(
    {
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        **_under("self_attn", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm"),
        "attn_output": "self_attn.out_proj",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
        **_mlp("feed_forward", "", _W123),
        **_mixture("feed_forward", _W123),
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    {"token_embd_norm": "model.embedding_norm", "output_norm": "model.embedding_norm"},
)
_BACKBONE = {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}
_KIMI_DELTA = {
    **{f"ssm_conv1d_{x}": f"self_attn.{x}_conv1d" for x in "qkv"},
    **{f"ssm_{x}": f"self_attn.{x}_proj" for x in ("f_a", "f_b", "g_a", "g_b")},
    **_under("self_attn", ssm_beta="b_proj", ssm_a="A_log", ssm_norm="o_norm"),
    "ssm_dt.bias": "self_attn.dt_bias",
}

# By `model_type`. Any other family has Llama's names, and rows in their original order.
LAYOUTS = {
    "llama": _LLAMA,
    "ministral3": _LLAMA,
    "granite": _LLAMA,
    "mixtral": Layout(_mixture("block_sparse_moe", _W123), pairs_rotary=True),
    "llama4_text": Layout(
        _mlp("feed_forward")
        | _mixture("feed_forward", router="router")
        | _mlp("feed_forward.shared_expert", "_shexp")
    ),
    "phi3": Layout(
        dict.fromkeys(("attn_qkv", "attn_q", "attn_k", "attn_v"), "self_attn.qkv_proj")
        | _mlp("mlp", "", "gate_up_proj gate_up_proj down_proj")
    ),
    "gpt2": Layout(
        {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        _under("transformer", token_embd="wte", position_embd="wpe", output_norm="ln_f"),
        "transformer.h",
    ),
    "gemma2": Layout(_GEMMA, adds_one=True),
    "gemma3_text": Layout(_GEMMA, adds_one=True),
    "gemma4_text": Layout(_GEMMA | _GEMMA4, _PER_LAYER),
    "gpt_oss": Layout({"ffn_gate_inp": "mlp.router"}),
    "granitemoe": Layout(_GRANITE_MOE, pairs_rotary=True),
    "granitemoehybrid": Layout(
        _GRANITE_MOE
        | _mamba("mamba")
        | _mlp("shared_mlp", "", _FUSED)
        | _mlp("shared_mlp", "_shexp", _FUSED),
        pairs_rotary=True,
    ),
    "laguna": Layout(_mlp("mlp.shared_expert", "_shexp")),
    "minimax_m2": Layout(
        _mixture("block_sparse_moe", _W123)
        | {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"}
    ),
    "mimo_v2_flash": Layout(
        {"layer_output_norm": "final_layernorm"},
        head={
            "post_attention_": "model.mtp.layers.0.pre_mlp_",
            "shared_head.norm": "model.mtp.layers.0.final_layernorm",
            "": "model.mtp.layers.0.",
        },
    ),
    "kimi_linear": Layout(_mixture("block_sparse_moe", _W123) | _KIMI_DELTA),
    "qwen3_next": Layout(
        _DELTA_NET
        | dict.fromkeys(("ssm_in", "attn_qkv", "attn_gate"), "linear_attn.in_proj_qkvz")
        | {"ssm_ba": "linear_attn.in_proj_ba"},
        head=_QWEN_HEAD,
        adds_one=True,
    ),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "mamba": Layout(
        _mamba("mixer", "dt_proj.bias") | {"attn_norm": "norm"}, _BACKBONE, "backbone.layers"
    ),
    "mamba2": Layout(_mamba("mixer") | {"attn_norm": "norm"}, _BACKBONE, "backbone.layers"),
    "nemotron_h": Layout(
        _mamba("mixer")
        | _attention("mixer")
        | _mlp("mixer")
        | _mixture("mixer")
        | _under("mixer", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj")
        | {"attn_norm": "norm"},
        _BACKBONE,
        "backbone.layers",
        head={
            "post_attention_layernorm": "mtp.layers.1.norm",
            "shared_head.norm": "mtp.layers.1.final_layernorm",
            r"(?=mixer\.(gate|experts|shared_experts|fc\d_latent_proj)\.)": "mtp.layers.1.",
            "": "mtp.layers.0.",
        },
        pairs_rotary=True,
    ),
    "jamba": Layout(
        _mamba("mamba", "dt_proj.bias")
        | _mlp("feed_forward")
        | _mixture("feed_forward", router="router")
        | {"ffn_norm": "pre_ff_layernorm"},
        {"output_norm": "model.final_layernorm"},
    ),
}
