"""DeepSeek-V3's experts and its MTP head, which other families have taken over."""

from typing import ClassVar, Literal

from torch import Tensor

from llm_engine.backends.parameters import Routing
from llm_engine.layers.mlp import Mixture, Mlp
from llm_engine.models.base import Size
from llm_engine.models.llama import Llama, LlamaConfig
from llm_engine.models.mtp_layout import MtpLayout
from llm_engine.models.weights import Weights


class DeepseekMoeConfig(LlamaConfig, kw_only=True):
    """The config keys of groups of experts beside shared ones, with DeepSeek-V2's defaults."""

    moe_intermediate_size: Size
    n_routed_experts: Size
    num_experts_per_tok: Size
    n_shared_experts: int | None = 2
    first_k_dense_replace: int = 0
    n_group: Size | None = None
    topk_group: Size | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: float = 1.0
    moe_layer_freq: Literal[1] = 1

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace


class DeepseekMoe(Llama):
    """Llama with experts that are routed by biased sigmoids, beside shared ones."""

    config: DeepseekMoeConfig
    expert_modules: ClassVar[tuple[str, str, str]] = "gate_proj", "up_proj", "down_proj"

    @property
    def mtp(self) -> MtpLayout | None:
        index = self.config.num_hidden_layers  # one past the last
        prefix = f"{self.body}layers.{index}"
        return MtpLayout(prefix, self.norm, lambda own: [self.block(own, index)])

    def feed_forward(self, block: Weights, index: int) -> Mlp | Mixture:
        weights = block / "mlp"
        return self.mixture(weights) if self.config.has_experts(index) else self.mlp(weights)

    def mixture(self, weights: Weights) -> Mixture:
        config = self.config
        count, size = config.n_routed_experts, config.hidden_size
        inner = config.moe_intermediate_size
        shared = inner * (config.n_shared_experts or 0)
        return Mixture(
            weights.router(size, "gate", count),
            self.routing(weights / "gate"),
            (weights / "experts").experts(count, size, inner, *self.expert_modules),
            self.mlp(weights / "shared_experts", shared) if shared else None,
        )

    def routing(self, weights: Weights) -> Routing:
        config = self.config
        return Routing(
            config.num_experts_per_tok,
            is_sigmoid=True,
            normalizes=bool(config.norm_topk_prob),
            factor=config.routed_scaling_factor,
            bias=correction_bias(weights, config.n_routed_experts),
            groups=config.n_group or 1,
            chosen_groups=config.topk_group or 1,
        )


def correction_bias(weights: Weights, experts: int) -> Tensor:
    """Read `Routing.bias`."""
    return weights.on_device(weights.read("e_score_correction_bias", experts))
