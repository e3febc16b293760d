"""Files from llama.cpp's own converter. These run if LLAMA_CPP names a copy of its source."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.gguf.checkpoint import open_checkpoint
from llm_proto.hub.model_files import ModelFiles
from tests.engine.mtp_heads import save_with_head
from tests.gguf_files.scores import prompt_scores
from tests.models import EOS, FAMILIES, VOCAB, randomize, save_tokenizer

SOURCE = os.environ.get("LLAMA_CPP")
pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP is not set")

_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 1e3, "original_max_position_embeddings": 128}
_MSCALE = {"rope_parameters": _YARN | {"factor": 8.0, "mscale": 0.7, "mscale_all_dim": 0.7}}
_WIDE = {"hidden_size": 96}  # the converter takes a head's size from it
_NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 32}
# What a file cannot say is set to what llama.cpp assumes, before the model is made.
MODELS = {
    "mistral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": {
        "query_pre_attn_scalar": 16,
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING] * 5 + [_FULL],
    },
    "granite": _WIDE,
    "granite-moe": _WIDE,
    "granite-hybrid": _WIDE | {"mamba_d_head": 32},
    "jamba": _WIDE,
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "qwen3-next": {"mlp_only_layers": []},
    "deepseek3": _MSCALE,
    "deepseek3.2": _MSCALE,
    "llama4": {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
    "kimi-linear": {"n_group": 1, "topk_group": 1},
    "lfm2": {"conv_bias": False},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "mamba2": {"time_step_limit": [0.0, math.inf]},
    "nemotron-h": _NEMOTRON,
    "nemotron-h-moe": _NEMOTRON,
}
# The converter reads configs as they were published. None removes a key.
PUBLISHED = {
    "gpt2": {"n_ctx": 1024},
    "minimax-m2": {"rotary_dim": 8},
    "granite-hybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "gemma4-unified": {"architectures": ["Gemma4ForCausalLM"]},
    "nemotron-h": {
        "num_experts_per_tok": None,
        "layers_block_type": None,
        "hybrid_override_pattern": "M-M*-",
        "num_hidden_layers": 5,
    },
    "kimi-linear": {
        "num_shared_experts": 2,
        "num_experts": 12,
        "first_k_dense_replace": 2,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2],
            "head_dim": 20,
            "short_conv_kernel_size": 4,
        },
    },
    "mimo": {
        "swa_head_dim": 48,
        "swa_num_attention_heads": 6,
        "swa_v_head_dim": 32,
        "swa_num_key_value_heads": 2,
        "topk_method": "noaux_tc",
        "hybrid_layer_pattern": [0, 1],
        "partial_rotary_factor": 0.334,
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "rope_parameters": None,
    },
}
NAMES = [name for name in FAMILIES if name not in ("deep", "qwen2-sliding")]
NAMES += ["qwen2+fused", "llama+fused", "qwen3.5-moe+fused"]
NAMES += [f"{name}+mtp" for name in ("qwen3.5", "qwen3-next", "glm4-moe", "nemotron-h-moe", "mimo")]


def save(name, folder):
    family, _, variant = name.partition("+")
    config, plain = FAMILIES[family](), folder.with_name(f"{name} plain") if variant else folder
    config.update(MODELS.get(family, {}))
    if family == "llama4":  # as Scout has
        config.rope_parameters = FAMILIES["llama3"]().rope_parameters
    if family == "phi3":
        del config.rope_parameters["attention_factor"]
    torch.manual_seed(0)
    randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(plain)
    spare = VOCAB - EOS - 1 if "gemma" in family else 0  # Gemma's table is cut to its tokens
    save_tokenizer(plain, marks=[f"<mark{i}>" for i in range(spare)])
    if variant:
        (save_with_head if variant == "mtp" else shutil.copytree)(plain, folder)
    if family == "kimi-linear":  # as published, a dense layer's MLP is not named as a mixture
        path = folder / "model.safetensors"
        dense = re.compile(r"block_sparse_moe(?=\.\w+_proj)")
        save_file({dense.sub("mlp", key): t for key, t in load_file(path).items()}, path)
    path, changes = folder / "config.json", PUBLISHED.get(family, {})
    keys = (
        json.loads(path.read_text()) | changes | {"num_nextn_predict_layers": int(variant == "mtp")}
    )
    path.write_text(json.dumps({k: v for k, v in keys.items() if changes.get(k, 0) is not None}))


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    chosen = [item for item in request.session.items if "converted" in item.fixturenames]
    folders = [root / item.callspec.params["name"] for item in chosen]
    for folder in folders:
        save(folder.name, folder)
    script = Path(__file__).with_name("llama_cpp_converter.py")
    env = os.environ | {"PYTHONPATH": f"{SOURCE}:{SOURCE}/gguf-py"}
    subprocess.run([sys.executable, script, *folders], env=env, check=True, capture_output=True)
    return root


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_model_is_its_original(converted, name):
    folder = converted / name
    assert not (error := folder / "error.txt").exists(), error.read_text()
    original = Checkpoint(ModelFiles(str(folder)))
    ours = open_checkpoint(ModelFiles(str(folder / "model.gguf")))
    for key in original.entries.keys() & ours.entries.keys():
        own, shape = ours.read(key, original.shape(key)), original.shape(key)
        torch.testing.assert_close(own.float(), original.read(key, shape), msg=key)
    drafts = {"speculative_config": {"method": "mtp"}} if name.endswith("+mtp") else {}
    found, expected = prompt_scores(folder / "model.gguf", **drafts), prompt_scores(folder)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
