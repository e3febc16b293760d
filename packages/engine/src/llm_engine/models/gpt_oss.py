"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import ClassVar

from llm_engine.backends.parameters import Activation, Routing
from llm_engine.layers.attention import Attention
from llm_engine.layers.mlp import Mixture
from llm_engine.layers.rotary import Rope
from llm_engine.models.attention_parts import read_sinks
from llm_engine.models.base import Size
from llm_engine.models.llama import LayeredConfig, Llama
from llm_engine.models.weights import Weights

_YARN = Rope("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class GptOssConfig(LayeredConfig, kw_only=True):
    """The keys of a gpt-oss config.json."""

    aliases: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.swiglu_alpha, self.swiglu_limit) != (1.702, 7):
            raise ValueError("swiglu_alpha must be 1.702, and swiglu_limit 7")

    @property
    def rope(self) -> Rope:
        return self.completed(self.rope_scaling or self.rope_parameters or _YARN, self.rope_theta)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, layer % 2 == 0) else None


class GptOss(Llama):
    """Llama with a sink for each head, and a mixture of experts in every layer."""

    config_type = GptOssConfig
    config: GptOssConfig
    activation = Activation.GATED_CLAMPED

    def mixer(self, block: Weights, index: int) -> Attention:
        weights = block / "self_attn"
        sinks = read_sinks(weights, self.config.attention_shape(index), "sinks")
        return replace(self.attention(weights, index), sinks=sinks)

    def feed_forward(self, block: Weights, index: int) -> Mixture:
        config, weights = self.config, block / "mlp"
        count, size, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        bias = weights.on_device(weights.read("router.bias", count))
        return Mixture(
            weights.router(size, "router", count),
            Routing(config.num_experts_per_tok, logit_bias=bias),
            (weights / "experts").fused_experts(
                count, size, inner, activation=self.activation, interleaved=True, bias=True
            ),
        )
