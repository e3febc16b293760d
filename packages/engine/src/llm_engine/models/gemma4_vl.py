"""Gemma 4 with images. In the larger models their tokens see each other both ways, in windows."""

from dataclasses import replace
from typing import ClassVar

from llm_engine.layers.attention import Attention
from llm_engine.models.base import ImageEncoder
from llm_engine.models.gemma4 import Gemma4
from llm_engine.models.gemma4_config import Gemma4Config, Gemma4UnifiedConfig
from llm_engine.models.gemma4_vision import (
    Gemma4Encoder,
    Gemma4VisionConfig,
    UnifiedEncoder,
    UnifiedVisionConfig,
)
from llm_engine.models.weights import Weights


class Gemma4VlConfig(Gemma4Config, kw_only=True):
    """The keys of the config.json of a Gemma 4 that takes images."""

    vision_config: Gemma4VisionConfig | None = None

    def encoder(self, weights: Weights) -> ImageEncoder | None:
        """Build the image encoder, unless the checkpoint was saved without it."""
        top = weights.find(probe := "vision_tower.patch_embedder.input_proj.weight", "model", "")
        vision = self.vision_config
        return Gemma4Encoder(vision, top, self.hidden_size) if vision and probe in top else None


class Gemma4UnifiedVlConfig(Gemma4UnifiedConfig, kw_only=True):
    """The keys of the config.json of a unified Gemma 4 that takes images."""

    vision_config: UnifiedVisionConfig | None = None

    def encoder(self, weights: Weights) -> ImageEncoder | None:
        """Build the image encoder, unless the checkpoint was saved without it."""
        top = weights.find("language_model.embed_tokens.weight", "model", "")
        own = top.find(probe := "pos_embedding", "vision_embedder", "embed_vision")
        if self.vision_config is None or probe not in own:
            return None
        return UnifiedEncoder(self.vision_config, own, top / "embed_vision", self.hidden_size)


class Gemma4Vl(Gemma4):
    """Gemma 4 with its image encoder. That of audio is not read."""

    config_type: ClassVar[type[Gemma4Config]] = Gemma4VlConfig

    def __init__(
        self, config: Gemma4VlConfig | Gemma4UnifiedVlConfig, weights: Weights, max_model_len: int
    ) -> None:
        self.images = config.encoder(weights.whole())
        if self.images is not None:
            self.images.is_bidirectional = config.use_bidirectional_attention == "vision"
        super().__init__(config, weights, max_model_len)

    def attention(self, weights: Weights, index: int, inputs: int | None = None) -> Attention:
        layer = super().attention(weights, index, inputs)
        if not (self.images and self.images.is_bidirectional and layer.shape.window):
            return layer
        return replace(layer, shape=replace(layer.shape, sees_ahead=True))


class Gemma4UnifiedVl(Gemma4Vl):
    """The Gemma 4 that projects pixels straight to tokens."""

    config_type = Gemma4UnifiedVlConfig
