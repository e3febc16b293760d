"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and sliding-window layers."""

from typing import ClassVar, Literal

from llm_engine.models.base import Size
from llm_engine.models.llama import Llama, LlamaConfig


class Qwen2Config(LlamaConfig, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each layer")

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen2(Llama):
    config_type: ClassVar[type[Qwen2Config]] = Qwen2Config
    always_qkv_bias = True
