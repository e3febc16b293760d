"""Gemma 3 with its SigLIP encoder. An image's tokens see each other both ways, in every layer."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.layers.attention import Attention
from llm_engine.layers.basic import Linear, scaled
from llm_engine.models.base import Size
from llm_engine.models.gemma3 import Gemma3, Gemma3Config
from llm_engine.models.siglip import Siglip, SiglipConfig
from llm_engine.models.vision import Preprocessor, squares, summed
from llm_engine.models.weights import Weights

_PROBE = "multi_modal_projector.mm_input_projection_weight"


class Gemma3VlConfig(Gemma3Config, kw_only=True):
    """The keys of the config.json of a Gemma 3 that takes images."""

    vision_config: SiglipConfig | None = None
    preprocessor: Preprocessor = Preprocessor()
    mm_tokens_per_image: Size = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if vision := self.vision_config:
            tokens, patches = self.mm_tokens_per_image, vision.image_size // vision.patch_size
            if math.isqrt(tokens) ** 2 != tokens or patches % math.isqrt(tokens):
                raise ValueError("mm_tokens_per_image must cut an image's patches into squares")


class Gemma3Vl(Gemma3):
    """Gemma 3 with an image encoder, unless the checkpoint was saved without that."""

    config_type = Gemma3VlConfig

    def __init__(self, config: Gemma3VlConfig, weights: Weights, max_model_len: int) -> None:
        top = weights.whole().find(_PROBE, "", "model")
        if config.vision_config and _PROBE in top:
            self.images = Gemma3Encoder(config.vision_config, config, top)
        super().__init__(config, weights, max_model_len)

    def attention(self, weights: Weights, index: int, inputs: int | None = None) -> Attention:
        layer = super().attention(weights, index, inputs)
        return replace(layer, shape=replace(layer.shape, sees_ahead=self.images is not None))


class Gemma3Encoder(Siglip):
    """SigLIP, with a projection of the mean of each square of patches."""

    is_bidirectional = True

    def __init__(self, vision: SiglipConfig, config: Gemma3VlConfig, weights: Weights) -> None:
        tower = weights.find("post_layernorm.weight", "vision_tower.vision_model", "vision_tower")
        super().__init__(vision, config.preprocessor, tower)
        self.most_tokens, size = config.mm_tokens_per_image, vision.hidden_size
        self.merge = self.across // math.isqrt(self.most_tokens)
        name = "multi_modal_projector.mm_soft_emb_norm"
        self._norm = weights.add_norm(name, size, vision.layer_norm_eps)
        self._norm.norm.weight.add_(1)
        matrix = weights.read(_PROBE, size, config.hidden_size)
        self._projection = Linear(self._backend, matrix.T.contiguous())

    def __call__(self, pixels: NDArray[np.uint8]) -> Tensor:
        backend, rows = self._backend, squares(self.across, self.across, self.merge)
        means = scaled(backend, self.merge**-2, summed(backend, self.states(pixels), rows))
        return self._projection(self._norm(means))
