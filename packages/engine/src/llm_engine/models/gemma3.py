"""Gemma 3's text model: norms on both sides of each sublayer, and mostly sliding windows."""

from dataclasses import replace
from typing import Literal

import msgspec
import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.parameters import Activation, Norm
from llm_engine.layers.basic import scaled
from llm_engine.layers.decoder import Block
from llm_engine.layers.rotary import Positive, Rope, rotary_table
from llm_engine.models.base import Size
from llm_engine.models.llama import LayeredConfig, Llama
from llm_engine.models.weights import Weights


class _Ropes(msgspec.Struct):
    full_attention: Rope | None = None
    sliding_attention: Rope | None = None


class Gemma3Config(LayeredConfig, kw_only=True):
    """The keys of a Gemma 3 config.json."""

    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = ""  # type: ignore[assignment]  # left over from earlier versions
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 131072
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    rope_parameters: _Ropes | None = None  # type: ignore[assignment]
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    tie_word_embeddings: bool | None = True
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = False

    @property
    def attends_both_ways(self) -> bool:
        return bool(self.use_bidirectional_attention) or super().attends_both_ways

    @property
    def rope(self) -> Rope:
        given = (self.rope_parameters or _Ropes()).full_attention or Rope()
        return self.completed(self.rope_scaling or given, given.rope_theta or self.rope_theta)

    @property
    def local_rope(self) -> Rope:
        given = (self.rope_parameters or _Ropes()).sliding_attention
        return self.completed(given or Rope(), self.rope_local_base_freq)

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def window(self, layer: int) -> int | None:
        size = self.sliding_window
        if size and self.use_bidirectional_attention:  # half of it lies on each side
            size = size // 2 + 1
        return size if self.slides(layer, (layer + 1) % self.sliding_window_pattern > 0) else None


class Gemma3(Llama):
    """Llama with scaled embeddings, four norms in a block, and its own RoPE for sliding layers."""

    config_type = Gemma3Config
    activation = Activation.GATED_GELU
    has_zero_centered_norms = True

    def __init__(self, config: Gemma3Config, weights: Weights, max_model_len: int) -> None:
        local = rotary_table(config.local_rope, config.head_size, max_model_len)
        self._local_rotary = weights.on_device(local)
        # transformers rounds it to the weights' format.
        self._embedding_scale = float(
            torch.tensor(config.hidden_size**0.5, dtype=weights.backend.dtype)
        )
        super().__init__(config, weights, max_model_len)

    def embed(self, batch: Batch) -> Tensor:
        return scaled(self.head.backend, self._embedding_scale, super().embed(batch))

    def block(self, weights: Weights, index: int) -> Block:
        attention = self.attention(weights / "self_attn", index)
        return Block(
            self.norm(weights, "input_layernorm"),
            replace(attention, rotary=self._local_rotary) if attention.shape.window else attention,
            self.norm(weights, "pre_feedforward_layernorm"),
            self.mlp(weights / "mlp"),
            after_attention=self.norm(weights, "post_attention_layernorm"),
            after_mlp=self.norm(weights, "post_feedforward_layernorm"),
        )

    def head_norms(self, weights: Weights) -> tuple[Norm, Norm]:
        size = self.config.head_size
        return self.norm(weights, "q_norm", size).norm, self.norm(weights, "k_norm", size).norm
