"""The models that tests use: two real ones, and small seeded checkpoints of each family."""

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

# No size is a multiple of a vector, so that every kernel's edges are used.
VOCAB = 301
EOS = 256
LLAMA = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "eos_token_id": EOS,
    "bos_token_id": None,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
}
_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
_DEEPSEEK = {key: value for key, value in LLAMA.items() if key != "head_dim"} | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 40,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
# With so many heads, no two scores are exactly 0. transformers has no rule for such a tie.
_SPARSE = _DEEPSEEK | {
    "q_lora_rank": 40,
    "index_topk": 37,
    "index_n_heads": 27,
    "index_head_dim": 24,
}
# The families with sparse attention. A cache holds the keys of two indexers.
SPARSE = {
    "deepseek3.2": lambda: transformers.DeepseekV32Config(
        **_SPARSE, rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
    ),
    "glm5": lambda: transformers.GlmMoeDsaConfig(
        **_SPARSE | {"num_hidden_layers": 5, "first_k_dense_replace": 4},
        indexer_types=["full", "full", "shared", "shared", "full"],
    ),
}
_SMALL = {"vocab_size": VOCAB, "hidden_size": 72, "eos_token_id": EOS, "bos_token_id": None}
_HYBRID = LLAMA | {"num_hidden_layers": 3, "pad_token_id": None}
_LFM2 = _HYBRID | {"layer_types": ["conv", "full_attention", "conv"]}
_GRANITE_HYBRID = {
    **_HYBRID,
    **_GRANITE,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "shared_intermediate_size": 68,
    "mamba_n_heads": 6,
    "mamba_d_state": 12,
    "mamba_chunk_size": 32,
}
_NEMOTRON = {key: value for key, value in _HYBRID.items() if key != "num_hidden_layers"} | {
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "n_groups": 2,
    "ssm_state_size": 12,
    "chunk_size": 32,
}
# A small random head's query can be all but orthogonal to its keys. With the usual epsilon, the
# norm of that result makes an error of 0.2 from weights in 16 bits, in transformers too.
_DELTA_EPS = {"rms_norm_eps": 1e-2}
_DELTA_NET = _HYBRID | {
    **_DELTA_EPS,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1]}
# No recurrent layer follows experts here: it would carry a near tie among them to later tokens.
_GATED_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 68,
}
# The families with a recurrent state.
HYBRIDS = {
    "lfm2": lambda: transformers.Lfm2Config(
        **_LFM2, conv_bias=True, block_multiple_of=20, block_ffn_dim_multiplier=1.3
    ),
    "lfm2-moe": lambda: transformers.Lfm2MoeConfig(
        **_LFM2,
        num_dense_layers=1,
        moe_intermediate_size=40,
        num_experts=6,
        num_experts_per_tok=2,
        routed_scaling_factor=1.5,
    ),
    "granite-hybrid": lambda: transformers.GraniteMoeHybridConfig(
        **_GRANITE_HYBRID, num_local_experts=5, mamba_proj_bias=True
    ),
    "nemotron-h": lambda: transformers.NemotronHConfig(
        **_NEMOTRON, hybrid_override_pattern="M-M*-"
    ),
    "nemotron-h-moe": lambda: transformers.NemotronHConfig(
        **_NEMOTRON,
        hybrid_override_pattern="ME*M",
        n_routed_experts=6,
        moe_intermediate_size=40,
        moe_shared_expert_intermediate_size=68,
        moe_latent_size=36,
        routed_scaling_factor=1.5,
    ),
    "jamba": lambda: transformers.JambaConfig(
        **_HYBRID,
        attn_layer_period=3,
        attn_layer_offset=1,
        expert_layer_period=3,
        expert_layer_offset=2,
        num_experts=4,
        mamba_d_state=6,
    ),
    "mamba": lambda: transformers.MambaConfig(
        **_SMALL, num_hidden_layers=2, state_size=6, use_bias=True
    ),
    "mamba2": lambda: transformers.Mamba2Config(
        **_SMALL,
        num_hidden_layers=2,
        num_heads=6,
        head_dim=24,
        n_groups=3,
        state_size=12,
        chunk_size=32,
        time_step_limit=(0.1, 1.0),
    ),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(
        **_DELTA_NET, **_GATED_EXPERTS, mlp_only_layers=[0, 1]
    ),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(
        **_DELTA_NET, rope_parameters={**_MROPE}, attention_bias=True, tie_word_embeddings=True
    ),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeTextConfig(
        **_DELTA_NET | {"num_hidden_layers": 2, "layer_types": None},
        **_GATED_EXPERTS,
        full_attention_interval=2,
        rope_parameters={**_MROPE},
    ),
    "kimi-linear": lambda: transformers.KimiLinearConfig(
        **{key: value for key, value in _DEEPSEEK.items() if key != "n_routed_experts"}
        | {"num_hidden_layers": 3, "first_k_dense_replace": 2, "pad_token_id": None}
        | {"routed_scaling_factor": 0.05},  # so ties matter little: its reference is slow to rerun
        **_DELTA_EPS,
        num_local_experts=12,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_num_heads=3,
        linear_head_dim=20,
    ),
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _HYBRID | {
    "sliding_window": 37,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
}
_K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# The families whose attention has more than a window: sinks, soft caps, shared KV, narrow values.
ATTENTION_VARIANTS = {
    "gpt-oss": lambda: transformers.GptOssConfig(
        **LLAMA | {"intermediate_size": 40},
        num_local_experts=6,
        num_experts_per_tok=2,
        sliding_window=37,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "gemma2": lambda: transformers.Gemma2Config(
        **LLAMA | {"pad_token_id": None},
        sliding_window=37,
        query_pre_attn_scalar=24,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
    "gemma4": lambda: transformers.Gemma4TextConfig(
        **_GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]},
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=20,
        vocab_size_per_layer_input=VOCAB,
    ),
    "gemma4-moe": lambda: transformers.Gemma4TextConfig(
        **_GEMMA4 | {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL]},
        **_K_EQ_V,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=40,
    ),
    "gemma4-unified": lambda: transformers.Gemma4UnifiedTextConfig(
        **_GEMMA4 | {"num_hidden_layers": 2, "layer_types": None, "global_head_dim": 512}, **_K_EQ_V
    ),
    "mimo": lambda: transformers.MiMoV2FlashConfig(
        **LLAMA | {"num_key_value_heads": 1, "head_dim": 48},
        v_head_dim=32,
        sliding_window=37,
        moe_intermediate_size=40,
        n_routed_experts=6,
        num_experts_per_tok=2,
    ),
}
_FEW_EXPERTS = {"moe_intermediate_size": 40, "num_experts_per_tok": 2}
# The families that are a short step from an older one.
RELATIVES = {
    "ministral3": lambda: transformers.Ministral3Config(
        **LLAMA | {"pad_token_id": None},
        rope_parameters=_YARN
        | {"original_max_position_embeddings": 32, "factor": 32.0, "llama_4_scaling_beta": 0.4}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "llama4": lambda: transformers.Llama4TextConfig(
        **LLAMA | {"intermediate_size": 40},
        intermediate_size_mlp=100,
        num_local_experts=5,
        interleave_moe_layer_step=2,
        no_rope_layer_interval=2,
        attention_chunk_size=37,
        floor_scale=23,
        attn_scale=0.4,
    ),
    "glm4-moe": lambda: transformers.Glm4MoeConfig(
        **LLAMA | {"head_dim": 32},
        **_FEW_EXPERTS,
        n_routed_experts=6,
        routed_scaling_factor=1.5,
        use_qk_norm=True,
        attention_bias=True,
    ),
    "minimax-m2": lambda: transformers.MiniMaxM2Config(
        **LLAMA | {"intermediate_size": 40},
        num_local_experts=6,
        num_experts_per_tok=2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5},
    ),
    "laguna": lambda: transformers.LagunaConfig(
        **LLAMA,
        **_FEW_EXPERTS,
        num_experts=6,
        shared_expert_intermediate_size=68,
        moe_routed_scaling_factor=1.5,
        sliding_window=37,
        layer_types=[_FULL, _SLIDING],
        num_attention_heads_per_layer=[6, 8],
        rope_parameters={
            _FULL: _YARN | {"partial_rotary_factor": 0.5},
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        },
    ),
}
FAMILIES = {
    "llama": lambda: transformers.LlamaConfig(**LLAMA, attention_bias=True, mlp_bias=True),
    "llama3": lambda: transformers.LlamaConfig(
        **LLAMA | {"head_dim": 80},
        tie_word_embeddings=True,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ),
    "deep": lambda: transformers.LlamaConfig(**LLAMA | {"num_hidden_layers": 6}),
    "qwen2": lambda: transformers.Qwen2Config(**LLAMA),
    "qwen2-sliding": lambda: transformers.Qwen2Config(
        **LLAMA | {"num_hidden_layers": 3},
        use_sliding_window=True,
        sliding_window=37,
        max_window_layers=1,
    ),
    "qwen3": lambda: transformers.Qwen3Config(**LLAMA | {"head_dim": 32}),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCAB, n_embd=48, n_head=3, n_layer=2, eos_token_id=EOS, bos_token_id=EOS
    ),
    "mistral": lambda: transformers.MistralConfig(**LLAMA, sliding_window=37),
    "yarn": lambda: transformers.Qwen3Config(**LLAMA, rope_parameters={**_YARN}),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **LLAMA | {"num_hidden_layers": 3, "pad_token_id": None},
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=37,
        query_pre_attn_scalar=24,
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        },
    ),
    "phi3": lambda: transformers.Phi3Config(
        **LLAMA | {"hidden_size": 96, "pad_token_id": None},
        original_max_position_embeddings=1024,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "attention_factor": 1.1,
            "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
            "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
        },
    ),
    "granite": lambda: transformers.GraniteConfig(**LLAMA, **_GRANITE),
    "granite-moe": lambda: transformers.GraniteMoeConfig(
        **LLAMA, **_GRANITE, num_local_experts=11, num_experts_per_tok=3
    ),
    "mixtral": lambda: transformers.MixtralConfig(**LLAMA, num_local_experts=4),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(
        **LLAMA, moe_intermediate_size=40, num_experts=6, num_experts_per_tok=2, mlp_only_layers=[0]
    ),
    "deepseek2": lambda: transformers.DeepseekV2Config(
        **_DEEPSEEK, q_lora_rank=None, topk_method="group_limited_greedy", norm_topk_prob=False
    ),
    "deepseek3": lambda: transformers.DeepseekV3Config(
        **_DEEPSEEK,
        q_lora_rank=40,
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ),
    "glm4-lite": lambda: transformers.Glm4MoeLiteConfig(**_DEEPSEEK, q_lora_rank=40),
    **RELATIVES,
    **SPARSE,
    **HYBRIDS,
    **ATTENTION_VARIANTS,
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE, marks=(), frame=None):
    """One token for each byte, EOS, and the special tokens `marks`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<eos>", *marks])
    if frame:
        ids = [(mark, inner.token_to_id(mark)) for mark in marks]
        inner.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=ids)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", chat_template=template
    ).save_pretrained(folder)


# By the end of a name, a mean and a deviation. Some recurrent heads forget at once.
_SPECIAL = {
    ".A_log": (-1.5, 1.5),
    ".dt_bias": (-0.5, 1.0),
    ".dt_proj.bias": (-0.5, 1.0),
    ".D": (1.0, 0.3),
    "conv1d.weight": (0.0, 0.4),
    ".conv.conv.weight": (0.0, 0.4),
    ".sinks": (1.0, 1.0),
    ".router.scale": (8.0, 1.0),
    ".per_expert_scale": (1.0, 0.3),
    ".gate_up_proj_bias": (0.0, 3.0),  # some reach the clamps
}


@torch.no_grad()
def randomize(model):
    """The usual initialization has zero biases and unit norms, which would hide mistakes."""
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        adds_one = model.config.model_type.startswith(("gemma2", "gemma3", "qwen3_next", "qwen3_5"))
        is_around_one = is_scale and (not adds_one or "linear_attn" in name)
        parameter.normal_(1.0 if is_around_one else 0.0, 0.15)
        for end in filter(name.endswith, _SPECIAL):
            parameter.normal_(*_SPECIAL[end])
        if model.config.model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
            parameter *= len(parameter) ** -0.5  # it has no other scale on its attention scores
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0.0, 0.15)
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 0.9)
    return model


def save_random(family, folder):
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForCausalLM.from_config(FAMILIES[family]()))
    for name, parameter in model.named_parameters():
        if family == "deep" and name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.data *= 0.04  # its next token is then mostly a matter of the last few
    model.save_pretrained(folder, max_shard_size="200KB" if family == "llama" else "1GB")
    save_tokenizer(folder)


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(EOS, (length,), generator=generator).tolist() for length in lengths]
