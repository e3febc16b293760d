"""The models that tests use: two real ones, and small seeded checkpoints of each family."""

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

# No size is a multiple of a vector, so that every kernel's edges are used.
VOCAB = 301
EOS = 256
_LLAMA = {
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
FAMILIES = {
    "llama": lambda: transformers.LlamaConfig(**_LLAMA, attention_bias=True, mlp_bias=True),
    "llama3": lambda: transformers.LlamaConfig(
        **_LLAMA | {"head_dim": 80},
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
    "deep": lambda: transformers.LlamaConfig(**_LLAMA | {"num_hidden_layers": 6}),
    "qwen2": lambda: transformers.Qwen2Config(**_LLAMA),
    "qwen2-sliding": lambda: transformers.Qwen2Config(
        **_LLAMA | {"num_hidden_layers": 3},
        use_sliding_window=True,
        sliding_window=37,
        max_window_layers=1,
    ),
    "qwen3": lambda: transformers.Qwen3Config(**_LLAMA | {"head_dim": 32}),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCAB, n_embd=48, n_head=3, n_layer=2, eos_token_id=EOS, bos_token_id=EOS
    ),
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_tokenizer(folder):
    """One token for each byte, and EOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def save_random(family, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(FAMILIES[family]())
    with torch.no_grad():
        # The usual initialization has zero biases and unit norms, which would hide mistakes.
        for name, parameter in model.named_parameters():
            is_scale = parameter.dim() == 1 and name.endswith("weight")
            parameter.normal_(1.0 if is_scale else 0.0, 0.15)
            if family == "deep" and name.endswith(("o_proj.weight", "down_proj.weight")):
                parameter *= 0.04  # its next token is then mostly a matter of the last few
    model.save_pretrained(folder, max_shard_size="200KB" if family == "llama" else "1GB")
    save_tokenizer(folder)


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(EOS, (length,), generator=generator).tolist() for length in lengths]
