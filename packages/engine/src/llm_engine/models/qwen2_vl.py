"""Qwen2.5-VL: Qwen2 with rotary places along three axes, behind an encoder of any size of image."""

from dataclasses import replace
from functools import partial
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.backends.parameters import Activation
from llm_engine.layers.attention import Attention
from llm_engine.layers.basic import Linear
from llm_engine.layers.decoder import Block
from llm_engine.layers.mlp import Mlp
from llm_engine.layers.rotary import Positive
from llm_engine.layers.spans import spans
from llm_engine.models.base import ImageEncoder, Size
from llm_engine.models.qwen2 import Qwen2, Qwen2Config
from llm_engine.models.vision import Colour, Preprocessor, side_by_side, squares
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError

_EPS = 1e-6


class _VisionRope(msgspec.Struct):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive | None = None


class _ClipColours(Preprocessor):
    image_mean: Colour = (0.48145466, 0.4578275, 0.40821073)
    image_std: Colour = (0.26862954, 0.26130258, 0.27577711)


class _VisionConfig(msgspec.Struct):
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    depth: Size = 32
    num_heads: Size = 16
    patch_size: Size = 14
    temporal_patch_size: Size = 2
    spatial_merge_size: Size = 2
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_theta: Positive = 10000.0
    rope_parameters: _VisionRope | None = None


class Qwen2VlConfig(Qwen2Config, kw_only=True):
    """The keys of a Qwen2.5-VL config.json."""

    vision_config: _VisionConfig
    preprocessor: _ClipColours
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    max_window_layers: int = 80
    rope_theta: float = 1e6


class Qwen2Vl(Qwen2):
    """Qwen2 with M-RoPE and an image encoder."""

    config_type = Qwen2VlConfig

    def __init__(self, config: Qwen2VlConfig, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        visual = weights.whole().find("merger.ln_q.weight", "visual", "model.visual")
        self.images = Qwen2VlEncoder(config, visual)
        sections = config.rope.mrope_section or (16, 24, 24)
        if len(sections) != 3 or 2 * sum(sections) != config.head_size:
            raise SetupError(
                "This config.json is not supported: mrope_section does not fit a head."
            )
        axes = np.arange(3, dtype=np.int32).repeat(sections)
        self._axes = weights.backend.upload(np.tile(axes, 2))

    def forward(self, batch: Batch) -> Tensor:
        if batch.offsets is not None:
            batch = replace(batch, angles=self.head.backend.angles(self.rotary, self._axes, batch))
        return super().forward(batch)


class Qwen2VlEncoder(ImageEncoder):
    """Qwen2.5-VL's vision transformer.

    Rows are sorted by window, within which most layers attend.
    """

    has_grid = True

    def __init__(self, config: Qwen2VlConfig, weights: Weights) -> None:
        self._vision = vision = config.vision_config
        self._preprocessor, self._backend = config.preprocessor, weights.backend
        self.patch, self.merge = vision.patch_size, vision.spatial_merge_size
        size, heads = vision.hidden_size, vision.num_heads
        self._shape = AttentionShape(heads, heads, size // heads, (size // heads) ** -0.5)
        frames, merged = vision.temporal_patch_size, size * self.merge**2
        kernel = weights.read("patch_embed.proj.weight", size, 3, frames, self.patch, self.patch)
        self._patches = Linear(self._backend, kernel.flatten(1))
        self._blocks = [self._block(weights / f"blocks.{i}") for i in range(vision.depth)]
        self._norm = weights.add_norm("merger.ln_q", size, _EPS)
        self._merger = Mlp(
            weights.linear(merged, {"merger.mlp.0": merged}, Activation.GELU, bias=True),
            weights.linear(merged, {"merger.mlp.2": config.hidden_size}, bias=True),
        )

    def __call__(self, pixels: NDArray[np.uint8]) -> Tensor:
        backend, vision = self._backend, self._vision
        height, width = (length // self.patch for length in pixels.shape[:2])
        places = np.stack(np.divmod(np.arange(height * width), width), axis=1)
        side = max(vision.window_size // self.patch // self.merge, 1) * self.merge
        windows = places // side @ [width, 1]
        order = windows.argsort(kind="stable")
        # A picture is a film of equal frames.
        patches = self._preprocessor.patches(pixels, self.patch)[order]
        patches = np.tile(patches, vision.temporal_patch_size).reshape(len(order), -1)
        residual = backend.join([self._patches(backend.join([backend.upload(patches)]))], True)
        batch = partial(
            spans, backend, self._shape, angles=backend.upload(self._angles(places[order]))
        )
        whole, windowed = batch([len(order)]), batch(np.unique(windows, return_counts=True)[1])
        update = None
        for index, block in enumerate(self._blocks):
            update = block(
                residual, update, whole if index in vision.fullatt_block_indexes else windowed
            )
        rows = order.argsort().astype(np.int32)[squares(height, width, self.merge)]
        return self._merger(side_by_side(backend, self._norm(residual, update), rows))

    def _angles(self, places: NDArray[np.int64]) -> NDArray[np.float32]:
        """The patches' rotary angles. Half of the frequencies go by row, and half by column."""
        half, vision = self._shape.head_size // 2, self._vision
        theta = (vision.rope_parameters or _VisionRope()).rope_theta or vision.rope_theta
        angles = (places[..., None] / theta ** (np.arange(0, half, 2) / half)).reshape(-1, half)
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)

    def _block(self, weights: Weights) -> Block:
        size, inner = self._vision.hidden_size, self._vision.intermediate_size
        linear = partial(weights.linear, bias=True)
        up = {"mlp.gate_proj": inner, "mlp.up_proj": inner}
        qkv, output = linear(size, {"attn.qkv": 3 * size}), linear(size, {"attn.proj": size})
        return Block(
            weights.add_norm("norm1", size, _EPS),
            Attention(weights.backend, 0, self._shape, qkv, output),
            weights.add_norm("norm2", size, _EPS),
            Mlp(linear(size, up, Activation.GATED_SILU), linear(inner, {"mlp.down_proj": size})),
        )
