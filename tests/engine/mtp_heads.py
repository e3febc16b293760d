"""Adds an MTP head to a small checkpoint, and computes its drafts with transformers' layers."""

import copy
import shutil
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.models import randomize

_UPDATES = ("o_proj.", "out_proj.", "down_proj")
_LIKE_DEEPSEEK = ("deepseek_v3", "glm4_moe")
_FINAL_NORMS = ("model.norm.weight", "backbone.norm_f.weight")


class Published(NamedTuple):
    """How a family's head is published: as a model of so few layers, and four modules more."""

    config: dict
    layers: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


def published(config):
    if config.model_type in _LIKE_DEEPSEEK:
        layer = f"model.layers.{config.num_hidden_layers}."
        names = (layer + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
        return Published({"num_hidden_layers": 1, "first_k_dense_replace": 0}, layer, *names)
    if config.model_type == "mimo_v2_flash":
        layer, kinds = "model.mtp.layers.0.", {"layer_types": ["sliding_attention"]}
        names = (layer + name for name in ("enorm", "hnorm", "eh_proj", "final_layernorm"))
        changes = kinds | {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
        return Published(changes, layer, *names)
    if config.model_type in ("deepseek_v32", "glm_moe_dsa", "glm4_moe_lite"):
        layer, keys = f"model.layers.{config.num_hidden_layers}.", ("layer_types", "indexer_types")
        names = (layer + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
        first = {key: kinds[:1] for key in keys if (kinds := getattr(config, key, None))}
        changes = first | {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}
        return Published(changes, layer, *names)
    if config.model_type == "nemotron_h":
        kinds = config.mtp_layers_block_type
        names = (f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj"))
        last = f"mtp.layers.{len(kinds) - 1}.final_layernorm"
        return Published({"layer_types": kinds}, "mtp.layers.{}.", *names, last)
    changes = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
    names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
    return Published(changes, "mtp.layers.{}.", *names)


@torch.no_grad()
def save_with_head(plain, folder):
    """Copies a checkpoint, and gives it a head that is often right and often wrong.

    All layers' updates are made small, so that the next token is mostly a matter of the last, and
    the head's projection mostly passes that token's embedding on.
    """
    torch.manual_seed(2)
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = transformers.AutoConfig.from_pretrained(plain)
    names, size = published(config), config.hidden_size
    config.update(names.config)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        folder / "layers"
    )
    tensors = _tensors(plain)
    (final,) = (t for name, t in tensors.items() if name in _FINAL_NORMS)
    for name, tensor in _tensors(folder / "layers").items():
        if ".layers." in name:
            index, rest = name.split(".", 3)[2:]
            if config.model_type == "mimo_v2_flash":
                rest = rest.replace("post_attention_layernorm", "pre_mlp_layernorm")
            tensors[names.layers.format(index) + rest] = tensor
    for name in (names.embedding_norm, names.hidden_norm, names.final_norm):
        tensors[f"{name}.weight"] = final + 0.05 * torch.randn(size)
    projection = 0.15 * torch.eye(size, 2 * size) + 0.002 * torch.randn(size, 2 * size)
    tensors[f"{names.projection}.weight"] = projection
    if config.model_type in _LIKE_DEEPSEEK:
        tensors[f"{names.layers}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{names.layers}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(_damped(tensors), folder / "model.safetensors")
    layers = folder / "layers/model.safetensors"
    save_file(_damped(load_file(layers)), layers)
    return folder


def _tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def _damped(tensors):
    return {n: t * 0.03 if any(end in n for end in _UPDATES) else t for n, t in tensors.items()}


def truth_of(folder):
    """Gives the logits of every token of a draft, for a history and the draft that was made."""
    target = transformers.AutoModelForCausalLM.from_pretrained(folder)
    is_deepseek = target.config.model_type in _LIKE_DEEPSEEK
    head = _their_head(target) if is_deepseek else _head_of_layers(target, folder)

    def logits(history, draft):
        states = target.base_model(torch.tensor([history[:-1]]), use_cache=False).last_hidden_state
        for depth in range(len(draft)):
            tokens = target.get_input_embeddings()(torch.tensor([history[1:] + draft[:depth]]))
            states = torch.cat([states, head(tokens, states)[:, -1:]], dim=1)
        return target.lm_head(states[0, -len(draft) :])

    return logits


def _their_head(target):
    """transformers has DeepSeek's, and finds its tensors by itself once it is told their layer."""
    target._keys_to_ignore_on_load_unexpected = [rf"layers\.{target.config.num_hidden_layers}\."]
    model = MtpModel.from_pretrained(target).eval()

    def head(tokens, states):
        positions = torch.arange(tokens.shape[1])[None]
        return model.forward_layer(0, states, positions, None, inputs_embeds=tokens)

    return head


def _head_of_layers(target, folder):
    body = transformers.AutoModelForCausalLM.from_pretrained(folder / "layers").base_model
    names, tensors = published(target.config), _tensors(folder)
    final = body.norm_f if hasattr(body, "norm_f") else body.norm
    embedding_norm, hidden_norm = copy.deepcopy(final), copy.deepcopy(final)
    embedding_norm.weight.data = tensors[f"{names.embedding_norm}.weight"]
    hidden_norm.weight.data = tensors[f"{names.hidden_norm}.weight"]
    final.weight.data = tensors[f"{names.final_norm}.weight"]

    def head(tokens, states):
        both = torch.cat([embedding_norm(tokens), hidden_norm(states)], dim=-1)
        x = both @ tensors[f"{names.projection}.weight"].T
        return body(inputs_embeds=x, use_cache=False).last_hidden_state

    return head
