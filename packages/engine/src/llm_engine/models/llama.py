"""Llama, and the base of the families that differ from it in details."""

from typing import ClassVar, Literal

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.backends.contract import Activation, Norm
from llm_engine.layers.attention import Attention
from llm_engine.layers.decoder import Block, Decoder, Mlp
from llm_engine.layers.rotary import Rope, rotary_table
from llm_engine.models.base import Model, ModelConfig, Size
from llm_engine.models.weights import Weights


class LlamaConfig(ModelConfig, kw_only=True):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        return None


class LlamaLayers:
    """Builds the parts of a block. Draft heads are made of them too."""

    always_qkv_bias: ClassVar[bool] = False

    def __init__(self, config: LlamaConfig, weights: Weights, max_model_len: int) -> None:
        self.config = config
        rope = config.rope_scaling or config.rope_parameters or Rope()
        self.rotary = weights.on_device(
            rotary_table(rope, config.rope_theta, config.head_size, max_model_len)
        )

    def block(self, weights: Weights, index: int) -> Block:
        hidden, eps = self.config.hidden_size, self.config.rms_norm_eps
        return Block(
            weights.add_norm("input_layernorm", hidden, eps),
            self.attention(weights / "self_attn", index),
            weights.add_norm("post_attention_layernorm", hidden, eps),
            self.mlp(weights / "mlp"),
        )

    def attention(self, weights: Weights, index: int, inputs: int | None = None) -> Attention:
        config = self.config
        hidden, size, heads = config.hidden_size, config.head_size, config.num_attention_heads
        kv_heads = config.num_key_value_heads or heads
        qkv = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        return Attention(
            weights.backend,
            index,
            AttentionShape(heads, kv_heads, size, size**-0.5, config.window(index)),
            weights.linear(
                inputs or hidden, qkv, bias=config.attention_bias or self.always_qkv_bias
            ),
            weights.linear(heads * size, {"o_proj": hidden}, bias=config.attention_bias),
            self.rotary,
            self.head_norms(weights),
        )

    def head_norms(self, weights: Weights) -> tuple[Norm, Norm] | None:
        return None

    def mlp(self, weights: Weights) -> Mlp:
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        up, bias = {"gate_proj": inner, "up_proj": inner}, self.config.mlp_bias
        return Mlp(
            weights.linear(hidden, up, Activation.GATED_SILU, bias=bias),
            weights.linear(inner, {"down_proj": hidden}, bias=bias),
        )


class Llama(LlamaLayers, Model):
    config_type: ClassVar[type[LlamaConfig]] = LlamaConfig

    def __init__(self, config: LlamaConfig, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        hidden, body = config.hidden_size, weights / "model"
        self.embedding = body.embedding("embed_tokens", config.vocab_size, hidden)
        self.decoder = Decoder(
            [self.block(body / f"layers.{i}", i) for i in range(config.num_hidden_layers)],
            body.add_norm("norm", hidden, config.rms_norm_eps),
        )
        self.head = self.embedding
        if not config.tie_word_embeddings:
            self.head = weights.linear(hidden, {"lm_head": config.vocab_size})

    def forward(self, batch: Batch) -> Tensor:
        return self.decoder(self.embedding.lookup(batch.token_ids), None, batch)
