"""Gemma 4's text model: shared KV, wider heads in full attention, per-layer embeddings, experts."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from llm_engine.backends.parameters import Activation, Norm, Routing
from llm_engine.layers.attention import Attention
from llm_engine.layers.basic import AddNorm
from llm_engine.layers.decoder import Block
from llm_engine.layers.gemma4 import Gemma4Block, NormedMixture, PerLayerEmbedding
from llm_engine.layers.mlp import Mixture, Mlp
from llm_engine.layers.rotary import rotary_table
from llm_engine.layers.sharding import widened
from llm_engine.models.gemma2 import embedding_scale
from llm_engine.models.gemma3 import Gemma3
from llm_engine.models.gemma4_config import Gemma4Config, Gemma4UnifiedConfig
from llm_engine.models.weights import Weights


class Gemma4(Gemma3):
    """Gemma 3 with plain norms, a norm of value heads, and a factor on each block's result."""

    config_type: ClassVar[type[Gemma4Config]] = Gemma4Config
    config: Gemma4Config
    has_zero_centered_norms = False
    has_partial_rotary = True

    def __init__(self, config: Gemma4Config, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        if config.hidden_size_per_layer_input:
            self.decoder = replace(self.decoder, keeps_embeddings=True)
        self.unused_modules = tuple(
            f"{self.body}layers.{layer}.self_attn.{module}."
            for layer in range(config.num_hidden_layers)
            if config.kv_source(layer) is not None
            for module in ("k_proj", "v_proj", "k_norm")
        )

    def rotary_table(self, positions: int) -> Tensor:
        return rotary_table(self.config.rope, self.config.global_head_dim, positions)

    def block(self, weights: Weights, index: int) -> Block:
        block, embedding = super().block(weights, index), None
        scalar = weights.checkpoint.read_number(f"{weights.prefix}layer_scalar")
        last_norm = block.after_mlp
        if width := self.config.hidden_size_per_layer_input:
            embedding = self.per_layer_embedding(weights, index, width)
            last_norm = embedding.output_norm
        assert isinstance(last_norm, AddNorm)
        last_norm.norm.weight.mul_(scalar)
        return Gemma4Block(**vars(block), embedding=embedding, scalar=scalar)

    def attention(self, weights: Weights, index: int, inputs: int | None = None) -> Attention:
        config, hidden = self.config, self.config.hidden_size
        whole, source = config.attention_shape(index), config.kv_source(index)
        size = whole.head_size
        qkv = self.qkv_modules(whole.heads * size, whole.kv_heads * size)
        if source is not None:
            qkv = {"q_proj": qkv["q_proj"]}
        elif config.attention_k_eq_v and not whole.window:
            del qkv["v_proj"]
        biases = self.attention_biases(weights)
        attention = weights.attention(
            index, whole, hidden, qkv, {"o_proj": hidden}, biases=biases, kv_source=source
        ).with_options(value_eps=config.rms_norm_eps)
        queries = self.norm(weights, "q_norm", size).norm
        keys = self.norm(weights, "k_norm", size).norm if source is None else queries
        return replace(attention, rotary=self.rotary, norms=(queries, keys))

    def feed_forward(self, block: Weights, index: int) -> Mlp | Mixture:
        config, size = self.config, self.config.hidden_size
        is_wide = config.use_double_wide_mlp and config.kv_source(index) is not None
        dense = self.mlp(block / "mlp", config.intermediate_size * (1 + is_wide))
        if not config.enable_moe_block:
            return dense
        count, inner = config.num_experts or 0, config.moe_intermediate_size or 0
        scale = block.on_device(block.read("router.scale", size)).mul_(size**-0.5)
        factors = block.on_device(block.read("router.per_expert_scale", count))
        return NormedMixture(
            block.router(size, "router.proj", count),
            Routing(config.top_k_experts or 0, expert_factors=factors),
            (block / "experts").fused_experts(count, size, inner, activation=self.activation),
            dense,
            router_norm=AddNorm(block.backend, Norm(scale, None, config.rms_norm_eps)),
            before_experts=self.norm(block, "pre_feedforward_layernorm_2"),
            after_experts=self.norm(block, "post_feedforward_layernorm_2"),
            after_shared=self.norm(block, "post_feedforward_layernorm_1"),
        )

    def per_layer_embedding(self, block: Weights, index: int, width: int) -> PerLayerEmbedding:
        """Build a layer's part of the second table, and of the projection of the first."""
        config, body = self.config, replace(block, prefix=self.body)
        size, eps = config.hidden_size, config.rms_norm_eps
        own, total = widened(range(index, index + 1), width), config.num_hidden_layers * width
        shape = config.vocab_size_per_layer_input or 0, total
        # The layer's input is (norm(projection / √size) + scale * row) / √2. Each factor is
        # followed by a norm, and so changes only that norm's epsilon.
        scale = embedding_scale(width, block)
        projection_norm = body.add_norm("per_layer_projection_norm", width, eps * size)
        projection_norm.norm.weight.div_(scale)
        return PerLayerEmbedding(
            (body / "embed_tokens_per_layer").layer_table(
                index, shape, width, config.pad_stands_for
            ),
            body.linear(size, {"per_layer_model_projection": total}, rows=[own]),
            projection_norm,
            block.linear(size, {"per_layer_input_gate": width}, Activation.GELU_TANH),
            block.linear(width, {"per_layer_projection": size}),
            block.add_norm("post_per_layer_input_norm", size, eps * 2 / scale**2),
        )


class Gemma4Unified(Gemma4):
    """The text model of the Gemma 4 that has no media encoders."""

    config_type = Gemma4UnifiedConfig
