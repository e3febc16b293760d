"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and sliding-window layers."""

from typing import ClassVar

from llm_engine.models.base import Size
from llm_engine.models.llama import LayeredConfig, Llama
from llm_engine.models.weights import Weights


class Qwen2Config(LayeredConfig, kw_only=True):
    """The keys of a Qwen2 config.json."""

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28

    def window(self, layer: int) -> int | None:
        slides = self.slides(layer, layer >= self.max_window_layers)
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen2(Llama):
    """Llama with biased queries, keys and values."""

    config_type: ClassVar[type[Qwen2Config]] = Qwen2Config
    always_qkv_bias = True

    def attention_biases(self, weights: Weights) -> tuple[bool, bool]:
        """The biases in use. Some configs set attention_bias, and mean only the family's usual."""
        return True, self.config.attention_bias and "o_proj.bias" in weights
