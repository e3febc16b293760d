"""Idefics3 and SmolVLM: Llama, behind a SigLIP encoder that takes square tiles."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.models.base import Size
from llm_engine.models.llama import Llama, LlamaConfig
from llm_engine.models.siglip import Siglip, SiglipConfig
from llm_engine.models.vision import Preprocessor, side_by_side, squares
from llm_engine.models.weights import Weights


class _VisionConfig(SiglipConfig):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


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
        self.images = Idefics3Encoder(config, weights.whole() / "model")


class Idefics3Encoder(Siglip):
    """SigLIP, with a connector that makes a token of each square of patches."""

    def __init__(self, config: Idefics3Config, weights: Weights) -> None:
        super().__init__(config.vision_config, config.preprocessor, weights / "vision_model")
        self.merge, name = config.scale_factor, "connector.modality_projection.proj"
        merged = config.vision_config.hidden_size * self.merge**2
        self._connector = weights.linear(merged, {name: config.hidden_size})

    def __call__(self, pixels: NDArray[np.uint8]) -> Tensor:
        rows = squares(self.across, self.across, self.merge)
        return self._connector(side_by_side(self._backend, self.states(pixels), rows))
