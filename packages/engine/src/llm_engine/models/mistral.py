"""Mistral: Llama with sliding windows. Mixtral adds a mixture of experts."""

from typing import ClassVar

from llm_engine.backends.parameters import Routing
from llm_engine.layers.mlp import Mixture
from llm_engine.models.base import Size
from llm_engine.models.llama import LayeredConfig, Llama
from llm_engine.models.weights import Weights


class MistralConfig(LayeredConfig, kw_only=True):
    """The keys of a Mistral config.json."""

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, True) else None


class Mistral(Llama):
    """Llama whose layers may have a sliding window."""

    config_type = MistralConfig


class MixtralConfig(MistralConfig, kw_only=True):
    """The keys of a Mixtral config.json."""

    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}

    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Mixtral(Llama):
    """Mistral with a mixture of experts in every layer."""

    config_type = MixtralConfig
    config: MixtralConfig

    def feed_forward(self, block: Weights, index: int) -> Mixture:
        config, weights = self.config, block / "block_sparse_moe"
        count, size = config.num_local_experts, config.hidden_size
        return Mixture(
            weights.router(size, "gate", count),
            Routing(config.num_experts_per_tok),
            (weights / "experts").experts(count, size, config.intermediate_size, "w1", "w3", "w2"),
        )
