"""Quantized checkpoints that their formats' own libraries write, and transformers' view of them."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers import AutoHfQuantizer

from tests import models

PUBLISHED = Path(__file__).parent / "published"
(PROMPT,) = models.random_prompts([64])
MXFP4_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}

# Most formats need sizes that their groups divide.
_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "v_head_dim": 32,
}


def save_aligned(family, folder):
    config = models.FAMILIES[family]()
    config.update({key: size for key, size in _SIZES.items() if hasattr(config, key)})
    torch.manual_seed(0)
    models.randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    models.save_tokenizer(folder)
    return folder


def copy_published(name, folder):
    """Returns its prompt and logprobs."""
    shutil.copytree(PUBLISHED / name, folder, dirs_exist_ok=True)
    models.save_tokenizer(folder)
    truth = json.loads((folder / "truth.json").read_text())
    return truth["prompt"], truth["logprobs"]


def save_compressed(plain, folder, *schemes, ignore=("lm_head", r"re:.*\.gate$")):
    """With compressed-tensors. Returns a folder that has the weights as it widens them again."""
    # Imported here, since the machine that runs tools/gpu-check need not have it.
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors, tree = _tensors(plain), nn.Module()
    # transformers fuses experts in memory, so these modules have the names that the files have.
    for name, weight in tensors.items():
        if weight.dim() == 2 and name.endswith(".weight") and "embed" not in name:
            *path, last, _ = name.split(".")
            parent = tree
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, layer := nn.Linear(*weight.shape[::-1], bias=False))
            layer.weight.data = weight.clone()
    groups = {f"group_{i}": {"targets": ["Linear"]} | own for i, own in enumerate(schemes)}
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer in tree.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            _observe(layer, scheme.weights)
    unchanged = {name: t for name, t in tensors.items() if name not in tree.state_dict()}
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    _save(plain, folder, unchanged | tree.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(tree)
    widened = {name: t for name, t in tree.state_dict().items() if name in tensors}
    return _save(plain, folder / "widened", unchanged | widened)


def save_fp8(plain, folder, names="proj", **options):
    """With transformers' quantizer, whose files transformers widens when it has no GPU."""
    config = transformers.FineGrainedFP8Config(**options)
    quantize, tensors = Fp8Quantize(AutoHfQuantizer.from_config(config)), _tensors(plain)
    chosen = {name: t for name, t in tensors.items() if re.search(names, name) and t.dim() == 2}
    _save(plain, folder, tensors | quantize.convert(chosen))
    edit_config(folder, quantization_config=config.to_dict())
    return folder


def save_mxfp4(plain, folder):
    """gpt-oss with random codes for its experts. Returns a folder as transformers widens them."""
    tensors, generator = _tensors(plain), torch.Generator().manual_seed(0)
    packed = {name: t for name, t in tensors.items() if not name.endswith("_proj")}
    for name in sorted(tensors.keys() - packed.keys()):
        count, inputs, outputs = tensors[name].shape
        draw = partial(torch.randint, dtype=torch.uint8, generator=generator)
        blocks = draw(256, (count, outputs, inputs // 32, 16))
        scales = draw(120, 125, blocks.shape[:-1])
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_config(_save(plain, folder, packed), quantization_config=MXFP4_CONFIG)
    return _save(plain, folder / "widened", tensors)


def rewrite(folder, change):
    """Replaces a folder's tensors with what `change` makes of them."""
    tensors = {name: tensor.clone() for name, tensor in change(_tensors(folder)).items()}
    for old in folder.glob("*.safetensors*"):
        old.unlink()
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def logprobs_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(PROMPT)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _observe(layer, args):
    """Each scale covers the range of its weights, as llm-compressor's plainest observer has it."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, (outputs, inputs) = layer.weight.data, layer.weight.shape
    rows, columns = args.block_structure or (
        outputs if args.strategy == "tensor" else 1,
        args.group_size or inputs,
    )
    padded = nn.functional.pad(weight, (0, -inputs % columns, 0, -outputs % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    whole = None
    if args.strategy == "tensor_group":
        whole = layer.weight_global_scale.data.copy_(generate_gparam(*weight.aminmax()))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    layer.weight_scale.data.copy_(scale.view(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zero.view(layer.weight_zero_point.shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(0.5)


def _tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def _save(plain, folder, tensors):
    ignored = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(plain, folder, ignore=ignored, dirs_exist_ok=True)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
