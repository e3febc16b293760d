"""Small seeded checkpoints that take images or give embeddings, adapters, and pictures."""

import base64
import io
import json
import re

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.families.classifiers import CLASSIFIERS, save_classifier
from tests.families.encoder_decoders import ENCODER_DECODERS, save_encoder_decoder
from tests.families.speech import WHISPERS, save_whisper
from tests.families.towers import TOWERS, save_vision
from tests.models import VOCAB, randomize, save_tokenizer

_SIZES = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 70, "pad_token_id": 1}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 600}
_MODERN = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 257)
_MODERN |= _SIZES | {"num_hidden_layers": 3, "local_attention": 12, "global_attn_every_n_layers": 2}
_ENCODERS = {
    "bert": lambda: transformers.BertConfig(**_SIZES),
    "roberta": lambda: transformers.XLMRobertaConfig(**_SIZES),
    "mpnet": lambda: transformers.MPNetConfig(**_SIZES),
    "distilbert": lambda: transformers.DistilBertConfig(
        vocab_size=VOCAB,
        dim=48,
        hidden_dim=70,
        n_layers=2,
        n_heads=3,
        max_position_embeddings=600,
        activation="relu",
    ),
    "modernbert": lambda: transformers.ModernBertConfig(**_MODERN),
    "modernbert-biased": lambda: transformers.ModernBertConfig(
        **_MODERN, attention_bias=True, mlp_bias=True, norm_bias=True, hidden_activation="silu"
    ),
}


def save_encoder(family, folder):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(_ENCODERS[family]())
    randomize(model).save_pretrained(folder)
    save_tokenizer(folder, None, ["[CLS]", "[SEP]"], frame="[CLS] $A [SEP]")


SAVERS = dict.fromkeys(TOWERS, save_vision)
SAVERS |= dict.fromkeys(CLASSIFIERS, save_classifier)
SAVERS |= dict.fromkeys(ENCODER_DECODERS, save_encoder_decoder)
SAVERS |= dict.fromkeys(WHISPERS, save_whisper)
SAVERS |= dict.fromkeys(_ENCODERS, save_encoder)


def save_adapter(model, folder, seed, rank=8):
    """For every `*_proj` of a model's blocks that can take one. It does without peft."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for file in sorted(model.glob("*.safetensors")):
        stored = load_file(file)
        heads = "mtp.", *(name.split("eh_proj")[0] for name in stored if "eh_proj" in name)
        for name, weight in stored.items():
            is_fixed = name.startswith(heads) or ".experts." in name or "kv_b_proj" in name
            is_projection = name.endswith("_proj.weight") and ".layers." in name
            if (is_projection and not is_fixed) or re.search(r"Attention\.[qkvo]\.weight", name):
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
