"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and image features that its first layers add."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.decoder import Block
from llm_engine.layers.mrope import MRope
from llm_engine.models.base import Size
from llm_engine.models.qwen2 import Qwen2Config
from llm_engine.models.qwen3 import Qwen3, Qwen3Config, Qwen3Moe, Qwen3MoeConfig
from llm_engine.models.qwen_vision import ClipColours, Qwen3VisionConfig, Qwen3VlEncoder
from llm_engine.models.weights import Weights

_PROBE = "patch_embed.proj.weight"


class Qwen3VlConfig(Qwen3Config, kw_only=True):
    """The keys of a Qwen3-VL config.json."""

    vision_config: Qwen3VisionConfig | None = None
    preprocessor: ClipColours = ClipColours()
    max_position_embeddings: Size = 128000
    rope_theta: float = 5e5

    def window(self, layer: int) -> None:
        return None


class Qwen3VlMoeConfig(Qwen3MoeConfig, kw_only=True):
    """The keys of a Qwen3-VL-MoE config.json."""

    vision_config: Qwen3VisionConfig | None = None
    preprocessor: ClipColours = ClipColours()
    num_key_value_heads: Size | None = 16
    max_position_embeddings: Size = 128000
    rope_theta: float = 5e5
    num_experts: Size = 60
    num_experts_per_tok: Size = 4
    norm_topk_prob: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.norm_topk_prob:  # transformers normalizes all the same
            raise ValueError("norm_topk_prob cannot be false")

    def window(self, layer: int) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class _DeepStackBlock(Block):
    """A block after which images' tokens get more of their features."""

    columns: slice  # of `Batch.deepstack`

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        update = super().__call__(residual, update, batch)
        if batch.deepstack is not None:
            self.attention.backend.add(residual, batch.deepstack[:, self.columns])
        return update


class Qwen3Vl(Qwen3):
    """Qwen3 with M-RoPE and an image encoder, unless the checkpoint was saved without that."""

    config_type: ClassVar[type[Qwen2Config]] = Qwen3VlConfig
    usual_sections: ClassVar[tuple[int, ...]] = (24, 20, 20)

    def __init__(
        self, config: Qwen3VlConfig | Qwen3VlMoeConfig, weights: Weights, max_model_len: int
    ) -> None:
        visual = weights.whole().find(
            _PROBE, "model.visual", "visual", "model.language_model.visual"
        )
        if (vision := config.vision_config) and _PROBE in visual:
            self.images = Qwen3VlEncoder(vision, config.preprocessor, visual, config.hidden_size)
        super().__init__(config, weights, max_model_len)
        sections = config.rope.mrope_section or self.usual_sections
        self._mrope = MRope.interleaved(weights.backend, self.rotary, sections)

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(self._mrope(batch))

    def block(self, weights: Weights, index: int) -> Block:
        block, size = super().block(weights, index), self.config.hidden_size
        if self.images is None or index >= self.images.deepstack:
            return block
        return _DeepStackBlock(**vars(block), columns=slice(index * size, (index + 1) * size))


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    """Qwen3-VL with Qwen3's mixture of experts."""

    config_type: ClassVar[type[Qwen3MoeConfig]] = Qwen3VlMoeConfig
