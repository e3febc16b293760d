"""Writes a small checkpoint as a GGUF file, by the `gguf` package's table of names."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType

_ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "granitemoe": "granitemoe",
    "gemma2": "gemma2",
    "gpt2": "gpt2",
    "qwen3_5_text": "qwen35",
    "deepseek_v2": "deepseek2",
    "mamba": "mamba",
}
_KEYS = {
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "block_count": "num_hidden_layers n_layer",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel",
    "ssm.state_size": "linear_key_head_dim state_size",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads time_step_rank",
}
# Where a block's fp16 scales are, and about how large its codes get.
_HALVES = {
    Type.Q8_0: ([0], 128),
    Type.Q4_0: ([0], 8),
    Type.Q5_0: ([0], 16),
    Type.Q4_1: ([0, 2], 16),
    Type.Q5_1: ([0, 2], 32),
    Type.Q4_K: ([0, 2], 16 * 32),
    Type.Q5_K: ([0, 2], 32 * 32),
    Type.Q6_K: ([208], 32 * 64),
}


def random_blocks(kind, shape, seed=0):
    """The bytes of a tensor in which every bit of every field is used."""
    (size, nbytes), random = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(seed)
    blocks = random.integers(256, size=(*shape[:-1], shape[-1] // size, nbytes), dtype=np.uint8)
    if kind is Type.MXFP4:
        blocks[..., 0] = random.integers(120, 123, blocks.shape[:-1])
    starts, largest = _HALVES.get(kind, ([], 1))
    for start in starts:
        scales = random.uniform(-0.15, 0.15, (*blocks.shape[:-1], 1)) / largest
        blocks[..., start : start + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


class Conversion:
    """A checkpoint's metadata and tensors as llama.cpp has them. A test may change either."""

    def __init__(self, folder):
        self.config = config = json.loads((folder / "config.json").read_text())
        config |= config.get("rope_parameters") or {}
        self.architecture = _ARCHITECTURES[config["model_type"]]
        self.keys = {f"{self.architecture}.{key}": value for key, value in self._keys().items()}
        self.keys |= vocabulary_keys(folder)
        stored = {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}
        kind = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}[self.architecture]
        names, stacks = gguf.get_tensor_name_map(kind, 8), defaultdict(dict)
        for original, tensor in stored.items():
            for name, part in self._transformed(original, tensor):
                expert = re.search(r"experts\.(\d+)\.", name)
                name = re.sub(r"(?<=experts\.)\d+\.", "", name)
                name = re.sub(r"model\.(.+)block_sparse_moe(?=\.experts)", r"\1feed_forward", name)
                name = names.get_name(name, try_suffixes=(".weight", ".bias"))
                stacks[name][expert and int(expert[1])] = part.numpy()
        self.tensors = {
            name: (parts[None] if None in parts else np.stack([parts[i] for i in sorted(parts)]))
            for name, parts in stacks.items()
        }
        self.types = {}
        if config.get("rope_type") == "llama3":
            self.tensors["rope_freqs.weight"] = self._llama3_factors(folder)

    def pack(self, types):
        """Gives random values of a type to the matrices whose names a pattern is found in."""
        for seed, (name, tensor) in enumerate(sorted(self.tensors.items())):
            kind = next((kind for key, kind in types.items() if re.search(key, name)), None)
            if kind is not None and tensor.ndim > 1:
                self.tensors[name], self.types[name] = random_blocks(kind, tensor.shape, seed), kind
        return self

    def unpack(self):
        """Has the `gguf` package turn those into float32."""
        for name in list(self.types):
            self.tensors[name] = gguf.dequantize(self.tensors[name], self.types.pop(name))
        return self

    def write(self, path, **options):
        path.parent.mkdir(exist_ok=True, parents=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(tensor), raw_dtype=self.types.get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _keys(self):
        config, keys = self.config, {"context_length": 2**20, "attention.head_count": 0}
        for key, names in _KEYS.items():
            for value in filter(None, map(config.get, names.split())):
                keys[key] = value
        if self.architecture == "deepseek2":
            size = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
            keys["attention.key_length_mla"] = size
        if self.architecture == "mamba":
            keys["ssm.inner_size"] = config["intermediate_size"]
        if self.architecture == "qwen35":
            keys["ssm.inner_size"] = keys["ssm.time_step_rank"] * config["linear_value_head_dim"]
            keys["rope.dimension_count"] = config["head_dim"] // 4
        return keys

    def _transformed(self, name, tensor):
        config, kind = self.config, self.architecture
        if kind in ("llama", "granitemoe") and re.search(r"[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2)
            tensor = tensor.flatten(0, 2)
        if kind in ("gemma2", "qwen35") and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            tensor = tensor + 1
        if kind == "gpt2" and ".c_" in name:
            tensor = tensor.t()
        if "linear_attn" in name:
            tensor = self._tiled(name, tensor)
        if name.endswith("A_log"):
            tensor = -tensor.exp()
        if name.endswith("input_linear.weight"):
            for role, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight", half
        elif "kv_b_proj" in name:
            heads = tensor.unflatten(0, (config["num_attention_heads"], -1))
            yield name.replace("kv_b", "k_b"), heads[:, : config["qk_nope_head_dim"]].mT
            yield name.replace("kv_b", "v_b"), heads[:, config["qk_nope_head_dim"] :]
        else:
            yield name.replace("dt_bias", "dt_proj.bias"), tensor.squeeze()

    def _tiled(self, name, tensor):
        """The value heads of a delta net, as the first of each key head and then the second."""
        heads, keys = (self.config[f"linear_num_{x}_heads"] for x in ("value", "key"))
        size = 1 if re.search("_[ab].weight|A_log|dt_bias", name) else None
        size, axis = size or self.config["linear_value_head_dim"], int("out_proj" in name)
        if name.endswith("norm.weight"):
            return tensor
        others, values = tensor.movedim(axis, 0).tensor_split([-heads * size])
        values = values.unflatten(0, (keys, -1, size)).transpose(0, 1).flatten(0, 2)
        return torch.cat([others, values]).movedim(0, axis)

    def _llama3_factors(self, folder):
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(folder))
        plain = self.config["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        return (plain / scaled).numpy()


def vocabulary_keys(folder, splitting="gpt-2"):
    """The metadata of a byte-level tokenizer."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    template = folder / "chat_template.jinja"
    ids = saved["model"]["vocab"] | {t["content"]: t["id"] for t in saved["added_tokens"]}
    types = {t["id"]: 3 if t["special"] else 4 for t in saved["added_tokens"]}
    merges = [m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]]
    keys = {
        "ggml.model": "gpt2",
        "ggml.pre": splitting,
        "ggml.tokens": [*sorted(ids, key=ids.get), f"[PAD{len(ids)}]"],
        "ggml.token_type": [*(types.get(i, 1) for i in range(len(ids))), 5],
        "ggml.merges": merges,
        "ggml.eos_token_id": ids.get(config.get("eos_token")),
        "chat_template": template.read_text() if template.exists() else config.get("chat_template"),
    }
    return {f"tokenizer.{key}": value for key, value in keys.items() if value}
