"""Phi-3 and Phi-4: Mistral with its projections already fused."""

from llm_engine.models.base import Size
from llm_engine.models.llama import Llama
from llm_engine.models.mistral import MistralConfig


class Phi3Config(MistralConfig, kw_only=True):
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None


class Phi3(Llama):
    config_type = Phi3Config

    def qkv_modules(self, queries: int, keys: int) -> dict[str, int]:
        return {"qkv_proj": queries + 2 * keys}

    def up_modules(self, inner: int) -> dict[str, int]:
        return {"gate_up_proj": 2 * inner}
