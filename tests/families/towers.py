"""Small seeded checkpoints that take images, with processor files in their published forms."""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models import EOS, FAMILIES, LLAMA, randomize, save_tokenizer

IMAGE_ID = EOS + 1
# Like SmolVLM's, it drops content that is not a list of parts.
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{% if p.type == 'image' %}IMAGE"
    "{% elif p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.3, 0.4, 0.5]}


class _Tower(NamedTuple):
    config: transformers.PreTrainedConfig
    marks: dict[str, str]  # special tokens from `IMAGE_ID` on, by their names in the tokenizer
    written: str
    files: dict[str, dict]


def _idefics3(kind):
    sizes = {"hidden_size": 40, "intermediate_size": 52, "image_size": 34, "patch_size": 4}
    config = kind(
        text_config=LLAMA | {"model_type": "llama", "pad_token_id": None},
        vision_config=sizes | {"num_hidden_layers": 2, "num_attention_heads": 2},
        image_token_id=IMAGE_ID,
        pad_token_id=None,
    )
    marks = {"image": "<image>", "fake_image": "<fake_token_around_image>"}
    marks |= {"global_image": "<global-img>", "end_of_utterance": "<end_of_utterance>"}
    sizing = {"size": {"longest_edge": 68}, "max_image_size": {"longest_edge": 34}}
    sizing |= {"image_processor_type": "Idefics3ImageProcessor"} | _COLOURS
    files = {"preprocessor": sizing, "processor": {"image_seq_len": 16}}
    return _Tower(config, marks, "<image>", files)


def _qwen(kind, text, vision, sizing):
    config = kind(
        text_config=text,
        vision_config={"intermediate_size": 52, "patch_size": 4, "num_heads": 2} | vision,
        image_token_id=IMAGE_ID,
        vision_start_token_id=IMAGE_ID + 1,
        vision_end_token_id=IMAGE_ID + 2,
        video_token_id=IMAGE_ID + 3,
    )
    marks = {"image": "<|image_pad|>", "vision_bos": "<|vision_start|>"}
    marks |= {"vision_eos": "<|vision_end|>", "video": "<|video_pad|>"}
    sizing |= {"patch_size": 4, "image_processor_type": "Qwen2VLImageProcessor"} | _COLOURS
    files = {"preprocessor": sizing, "processor": {}}
    return _Tower(config, marks, "<|vision_start|><|image_pad|><|vision_end|>", files)


def _qwen2():
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 3, 3]}
    vision = {"hidden_size": 32, "out_hidden_size": 96, "depth": 2}
    vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    text = LLAMA | {"hidden_size": 96, "rope_parameters": rope}
    sizing = {"min_pixels": 16 * 16, "max_pixels": 48 * 48}
    return _qwen(transformers.Qwen2_5_VLConfig, text, vision, sizing)


def _qwen3(kind, text, **more):
    """Its heads of 24 are padded, as the published ones of 72 are."""
    vision = {"hidden_size": 48, "out_hidden_size": 72, "depth": 3, "num_position_embeddings": 25}
    sizing = {"size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}, "merge_size": 2}
    return _qwen(kind, text, vision | more, sizing | {"temporal_patch_size": 2})


def _qwen3_vl(kind, **more):
    """In a pipeline of two stages, each has a layer that adds to the images' tokens."""
    rope = {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [4, 2, 2]}
    text = LLAMA | {"num_hidden_layers": 3, "rope_parameters": rope | {"mrope_interleaved": True}}
    return _qwen3(kind, text | more, deepstack_visual_indexes=[0, 1, 2])


def _gemma3():
    sizes = {"hidden_size": 40, "intermediate_size": 52, "image_size": 56, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=FAMILIES["gemma3"]().to_dict(),
        vision_config=sizes
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "vision_use_head": False},
        mm_tokens_per_image=49,  # more than its window
        image_token_index=IMAGE_ID,
        boi_token_index=IMAGE_ID + 1,
        eoi_token_index=IMAGE_ID + 2,
    )
    marks = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
    sizing = {"size": {"height": 56, "width": 56}, "resample": 2, "do_pan_and_scan": None}
    sizing |= {"image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 49} | _COLOURS
    files = {"preprocessor": sizing, "processor": {"image_seq_length": 49}}
    return _Tower(config, marks, "<start_of_image>", files)


def _gemma4(name, text, vision, **more):
    ids = ["image", "boi", "eoi", "audio", "boa", "video"]
    config = getattr(transformers, f"{name}Config")(
        text_config=FAMILIES[text]().to_dict() | {"pad_token_id": 5} | more,
        vision_config=vision | {"patch_size": 2},
        **{f"{kind}_token_id": IMAGE_ID + i for i, kind in enumerate(ids)},
    )
    tokens = ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<|video|>"]
    marks = dict(zip(ids, tokens, strict=True)) | {"eoa": "<audio|>"}
    sizing = {"patch_size": 2, "pooling_kernel_size": 3, "max_soft_tokens": 70, "resample": 3}
    sizing |= {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    processor = {
        "image_processor": sizing | {"image_processor_type": f"{name}ImageProcessor"},
        "video_processor": {"video_processor_type": f"{name}VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": f"{name}AudioFeatureExtractor"},
    }
    return _Tower(config, marks, "<|image|>", {"processor": processor})


_GEMMA4 = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 2, "head_dim": 24}
_GEMMA4 |= {"num_attention_heads": 2, "num_key_value_heads": 1, "position_embedding_size": 210}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_EXPERTS = {"moe_intermediate_size": 40, "num_experts": 6, "num_experts_per_tok": 2}
TOWERS = {
    "idefics3": lambda: _idefics3(transformers.Idefics3Config),
    "smolvlm": lambda: _idefics3(transformers.SmolVLMConfig),
    "qwen2-vl": _qwen2,
    "qwen3-vl": lambda: _qwen3_vl(transformers.Qwen3VLConfig),
    "qwen3-vl-moe": lambda: _qwen3_vl(transformers.Qwen3VLMoeConfig, **_EXPERTS),
    "qwen3.5-vl": lambda: _qwen3(transformers.Qwen3_5Config, FAMILIES["qwen3.5"]().to_dict()),
    "qwen3.5-vl-moe": lambda: _qwen3(
        transformers.Qwen3_5MoeConfig, FAMILIES["qwen3.5-moe"]().to_dict()
    ),
    "gemma3-vl": _gemma3,
    # As E2B and E4B are, and as the larger ones are.
    "gemma4-vl": lambda: _gemma4("Gemma4", "gemma4", _GEMMA4 | {"use_clipped_linears": True}),
    "gemma4-vl-moe": lambda: _gemma4(
        "Gemma4", "gemma4-moe", _GEMMA4 | {"standardize": True}, **_BOTH_WAYS
    ),
    "gemma4-unified-vl": lambda: _gemma4(
        "Gemma4Unified",
        "gemma4-unified",
        {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70},
        **_BOTH_WAYS,
    ),
}
# By the end of a buffer's name, its mean and deviation. Such bounds clip many values.
_BUFFERS = {"_min": (-0.9, 0.1), "_max": (0.9, 0.1), "std_bias": (0, 3), "std_scale": (1, 0.3)}


def save_vision(family, folder):
    config, marks, written, files = TOWERS[family]()
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    for name, buffer in model.named_buffers():
        for end in filter(name.endswith, _BUFFERS):
            buffer.normal_(*_BUFFERS[end])
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm) and module.weight.mean() < 0.5:
            module.weight.data += 1  # unlike the norms of its text model
    model.save_pretrained(folder)
    save_tokenizer(folder, _TEMPLATE.replace("IMAGE", written), list(marks.values()))
    named = {"extra_special_tokens": {f"{name}_token": mark for name, mark in marks.items()}}
    files["tokenizer"] = json.loads((folder / "tokenizer_config.json").read_text()) | named
    for name, content in files.items():
        (folder / f"{name}_config.json").write_text(json.dumps(content))


def add_mtp_head(folder):
    """Gives Qwen3.5 a head that is its layer with attention, on the next token's embedding."""
    tensors = load_file(path := folder / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if ".layers.1." in name:
            tensors[f"mtp.layers.0.{name.partition('.layers.1.')[2]}"] = tensor.clone()
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = torch.zeros(72)
    save_file(tensors | {"mtp.fc.weight": torch.eye(72, 144)}, path)
    return folder
