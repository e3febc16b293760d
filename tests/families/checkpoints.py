"""Small seeded checkpoints that take images or give embeddings, adapters, and pictures."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.models import EOS, LLAMA, VOCAB, randomize, save_tokenizer

IMAGE_ID = EOS + 1
_MARKS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "qwen2-vl": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
# Like SmolVLM's, it drops content that is not a list of parts.
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{% if p.type == 'image' %}IMAGE"
    "{% elif p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.3, 0.4, 0.5]}


def save_vision(family, folder):
    if family != "qwen2-vl":
        sizes = {"hidden_size": 40, "intermediate_size": 52, "image_size": 34, "patch_size": 4}
        kind = transformers.SmolVLMConfig if family == "smolvlm" else transformers.Idefics3Config
        config = kind(
            text_config=LLAMA | {"model_type": "llama", "pad_token_id": None},
            vision_config=sizes | {"num_hidden_layers": 2, "num_attention_heads": 2},
            image_token_id=IMAGE_ID,
            pad_token_id=None,
        )
        sizing = {"size": {"longest_edge": 68}, "max_image_size": {"longest_edge": 34}}
        written, processor = "<image>", "Idefics3"
    else:
        rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 3, 3]}
        sizes = {"hidden_size": 32, "intermediate_size": 52, "out_hidden_size": 96, "depth": 2}
        windows = {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
        config = transformers.Qwen2_5_VLConfig(
            text_config=LLAMA | {"hidden_size": 96, "rope_parameters": rope},
            vision_config=sizes | windows | {"num_heads": 2},
            image_token_id=IMAGE_ID,
            vision_start_token_id=IMAGE_ID + 1,
            vision_end_token_id=IMAGE_ID + 2,
            video_token_id=IMAGE_ID + 3,
        )
        sizing = {"patch_size": 4, "min_pixels": 16 * 16, "max_pixels": 48 * 48}
        written, processor = "<|vision_start|><|image_pad|><|vision_end|>", "Qwen2VL"
    torch.manual_seed(0)
    randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    save_tokenizer(
        folder, _TEMPLATE.replace("IMAGE", written), _MARKS.get(family, _MARKS["idefics3"])
    )
    named = {"image_processor_type": f"{processor}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(named | sizing | _COLOURS))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))


def save_encoder(family, folder):
    sizes = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 70}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 600}
    config = {"bert": transformers.BertConfig, "roberta": transformers.XLMRobertaConfig}[family]
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config(**sizes, pad_token_id=1))
    randomize(model).save_pretrained(folder)
    save_tokenizer(folder, None, ["[CLS]", "[SEP]"], frame="[CLS] $A [SEP]")


SAVERS = {"idefics3": save_vision, "smolvlm": save_vision, "qwen2-vl": save_vision}
SAVERS |= {"bert": save_encoder, "roberta": save_encoder}


def save_adapter(model, folder, seed, rank=8):
    """For every `*_proj` of a model's blocks that can take one. It does without peft."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for file in sorted(model.glob("*.safetensors")):
        for name, weight in load_file(file).items():
            is_fixed = name.startswith("mtp.") or ".experts." in name or "kv_b_proj" in name
            if name.endswith("_proj.weight") and ".layers." in name and not is_fixed:
                stem, (outputs, inputs) = f"base_model.model.{name[:-7]}", weight.shape
                for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                    values = torch.randn(shape, generator=generator) * 0.15
                    tensors[f"{stem}.lora_{factor}.weight"] = values
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return folder


def picture(width=50, height=37, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    data = data if isinstance(data, bytes) else file_of(data)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A conversation of one message. A part is text, a picture, a file's bytes or a URL."""

    def written(part):
        if isinstance(part, str) and not part.startswith(("data:", "http:", "file:")):
            return {"type": "text", "text": part}
        url = part if isinstance(part, str) else data_url(part)
        return {"type": "image_url", "image_url": {"url": url}}

    return [{"role": "user", "content": list(map(written, parts))}]
