"""A model and a backend that Throughline finds by their entry points."""

from dataclasses import replace

import torch
from torch import Tensor

from llm_engine.backends.parameters import Matrix
from llm_engine.backends.reference import ReferenceBackend
from llm_engine.layers.attention import Attention
from llm_engine.models.llama import Llama, LlamaConfig
from llm_engine.models.weights import Weights
from llm_proto.settings import EngineSettings


class SmolLm3Config(LlamaConfig, kw_only=True):
    no_rope_layers: list[int]  # despite its name, 1 for each layer that has rotary positions
    tie_word_embeddings: bool | None = True


class SmolLm3(Llama):
    """Llama, with no positions in some layers."""

    config_type = SmolLm3Config
    config: SmolLm3Config

    def mixer(self, block: Weights, index: int) -> Attention:
        attention = self.attention(block / "self_attn", index)
        return attention if self.config.no_rope_layers[index] else replace(attention, rotary=None)


class CountingBackend(ReferenceBackend):
    """A new backend can start from the reference, and replace its ops one at a time."""

    def __init__(self, settings: EngineSettings, dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        self.identity = "counting"
        self.multiplications = 0

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        self.multiplications += len(x) * matrix.parameters
        return super().linear(x, matrix)
