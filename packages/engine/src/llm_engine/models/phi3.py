"""Phi-3 and Phi-4: Mistral with its projections already fused."""

import msgspec

from llm_engine.layers.rotary import Rope
from llm_engine.models.base import Size
from llm_engine.models.llama import Llama, LlamaConfig


class Phi3Config(LlamaConfig, kw_only=True):
    """The keys of a Phi-3 config.json."""

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None

    @property
    def rope(self) -> Rope:
        rope = super().rope  # the first configs call LongRoPE yarn
        return msgspec.structs.replace(rope, rope_type="longrope") if rope.kind == "yarn" else rope

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Phi3(Llama):
    """Llama whose checkpoint has fused projections, and whose RoPE may be partial."""

    config_type = Phi3Config
    has_partial_rotary = True

    def qkv_modules(self, queries: int, keys: int) -> dict[str, int]:
        return {"qkv_proj": queries + 2 * keys}

    def up_modules(self, inner: int) -> dict[str, int]:
        return {"gate_up_proj": 2 * inner}
