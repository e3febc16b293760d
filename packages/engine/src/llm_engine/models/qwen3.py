"""Qwen3: Llama with a norm on each query and key head; and its mixture of experts."""

from typing import ClassVar

from llm_engine.backends.parameters import Norm, Routing
from llm_engine.layers.mlp import Mixture, Mlp
from llm_engine.models.base import Size
from llm_engine.models.llama import Llama
from llm_engine.models.qwen2 import Qwen2Config
from llm_engine.models.weights import Weights


class Qwen3Config(Qwen2Config, kw_only=True):
    """The keys of a Qwen3 config.json."""

    head_dim: Size | None = 128


class Qwen3(Llama):
    """Llama with a norm on each query head and each key head."""

    config_type: ClassVar[type[Qwen2Config]] = Qwen3Config

    def head_norms(self, weights: Weights) -> tuple[Norm, Norm]:
        return self.qk_norms(weights)


class Qwen3MoeConfig(Qwen2Config, kw_only=True):
    """The keys of a Qwen3-MoE config.json."""

    num_key_value_heads: Size | None = 4
    moe_intermediate_size: Size
    num_experts: Size = 128
    num_local_experts: Size | None = None  # the newer name
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def has_experts(self, layer: int) -> bool:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        return not is_dense


class Qwen3Moe(Qwen3):
    """Qwen3 with a mixture of experts in some or all of its layers."""

    config_type: ClassVar[type[Qwen3MoeConfig]] = Qwen3MoeConfig
    config: Qwen3MoeConfig

    def feed_forward(self, block: Weights, index: int) -> Mlp | Mixture:
        config, weights = self.config, block / "mlp"
        if not config.has_experts(index):
            return self.mlp(weights)
        count = config.num_local_experts or config.num_experts
        return Mixture(
            weights.router(config.hidden_size, "gate", count),
            Routing(config.num_experts_per_tok, normalizes=config.norm_topk_prob),
            self.experts(weights / "experts", count),
        )

    def experts(self, weights: Weights, count: int) -> Mlp:
        size, inner = self.config.hidden_size, self.config.moe_intermediate_size
        return weights.fused_experts(count, size, inner)
