"""Idefics3 and SmolVLM: Llama, behind a SigLIP encoder that takes square tiles."""

from functools import partial
from typing import Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import AttentionShape
from llm_engine.layers.attention import Attention
from llm_engine.layers.basic import Linear
from llm_engine.layers.decoder import Block, Decoder
from llm_engine.layers.mlp import Mlp
from llm_engine.layers.spans import spans
from llm_engine.models.activations import Gelu, gelu
from llm_engine.models.base import ImageEncoder, Size
from llm_engine.models.llama import Llama, LlamaConfig
from llm_engine.models.vision import Preprocessor, side_by_side, squares
from llm_engine.models.weights import Weights


class _VisionConfig(msgspec.Struct):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Gelu = "gelu_pytorch_tanh"


class Idefics3Config(LlamaConfig, kw_only=True):
    """The keys of an Idefics3 or SmolVLM config.json."""

    vision_config: _VisionConfig
    preprocessor: Preprocessor
    scale_factor: Size = 2
    model_type: Literal["llama", "idefics3", "smolvlm"] = "llama"  # text_config's, if it has one
    # A nested config is saved without the values that are Llama's defaults.
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32


class Idefics3(Llama):
    """Llama with a SigLIP image encoder."""

    config_type = Idefics3Config

    def __init__(self, config: Idefics3Config, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        self.images = Siglip(config, weights.whole() / "model")


class Siglip(ImageEncoder):
    """The SigLIP encoder of one square tile, with its connector to the text model."""

    def __init__(self, config: Idefics3Config, weights: Weights) -> None:
        self._vision = vision = config.vision_config
        self._preprocessor, self._backend = config.preprocessor, weights.backend
        self.patch, self.side = vision.patch_size, vision.image_size
        self.merge = config.scale_factor
        size, heads, body = vision.hidden_size, vision.num_attention_heads, weights / "vision_model"
        # Heads are padded with zeros, to a size that every backend takes.
        padded = -(-size // heads // 16) * 16
        self._shape = AttentionShape(heads, heads, padded, (size // heads) ** -0.5)
        kernel = body.read("embeddings.patch_embedding.weight", size, 3, self.patch, self.patch)
        bias = body.read("embeddings.patch_embedding.bias", size)
        self._patches = Linear(self._backend, kernel.flatten(1), bias)
        places = body.read(
            "embeddings.position_embedding.weight", (self.side // self.patch) ** 2, size
        )
        self._places = body.on_device(places)
        self._encoder = Decoder(
            [self._block(body / f"encoder.layers.{i}") for i in range(vision.num_hidden_layers)],
            body.add_norm("post_layernorm", size, vision.layer_norm_eps, layer_norm=True),
        )
        name = "connector.modality_projection.proj"
        self._connector = weights.linear(size * self.merge**2, {name: config.hidden_size})

    def __call__(self, pixels: NDArray[np.uint8]) -> Tensor:
        backend, side = self._backend, len(pixels) // self.patch
        pixels = pixels[: side * self.patch, : side * self.patch]  # the rest is in no patch
        patches = self._preprocessor.patches(pixels, self.patch).reshape(side * side, -1)
        update = self._patches(backend.join([backend.upload(patches)]))
        batch = spans(backend, self._shape, [side * side])
        states = self._encoder(backend.join([self._places], is_residual=True), update, batch)
        return self._connector(side_by_side(backend, states, squares(side, side, self.merge)))

    def _block(self, weights: Weights) -> Block:
        size, inner = self._vision.hidden_size, self._vision.intermediate_size
        norm = partial(
            weights.add_norm, size=size, eps=self._vision.layer_norm_eps, layer_norm=True
        )
        own, names = weights / "self_attn", ("q_proj", "k_proj", "v_proj")
        qkv = Linear(
            weights.backend,
            torch.cat([self._padded(own.read(f"{n}.weight", size, size).T).T for n in names]),
            torch.cat([self._padded(own.read(f"{n}.bias", size)) for n in names]),
        )
        output = (
            self._padded(own.read("out_proj.weight", size, size)),
            own.read("out_proj.bias", size),
        )
        return Block(
            norm("layer_norm1"),
            Attention(weights.backend, 0, self._shape, qkv, Linear(weights.backend, *output)),
            norm("layer_norm2"),
            Mlp(
                weights.linear(size, {"mlp.fc1": inner}, gelu(self._vision.hidden_act), bias=True),
                weights.linear(inner, {"mlp.fc2": size}, bias=True),
            ),
        )

    def _padded(self, tensor: Tensor) -> Tensor:
        """The tensor with its last dimension padded, head by head."""
        heads = tensor.unflatten(-1, (self._shape.heads, -1))
        return functional.pad(heads, (0, self._shape.head_size - heads.shape[-1])).flatten(-2)
