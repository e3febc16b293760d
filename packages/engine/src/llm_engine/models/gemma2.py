"""Gemma 2, and the base of the later Gemmas: norms on both sides of each sublayer."""

from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.parameters import Activation
from llm_engine.layers.basic import SplitEmbedding, scaled
from llm_engine.layers.decoder import Block
from llm_engine.layers.rotary import Positive
from llm_engine.models.base import Size
from llm_engine.models.llama import LayeredConfig, Llama
from llm_engine.models.weights import Weights


class Gemma2Config(LayeredConfig, kw_only=True):
    """The keys of a Gemma 2 config.json."""

    vocab_size: Size = 256000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = ""  # type: ignore[assignment]  # left over from earlier versions
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    max_position_embeddings: Size = 8192
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    tie_word_embeddings: bool | None = True
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    use_bidirectional_attention: bool | None = None

    @property
    def attends_both_ways(self) -> bool:
        return self.use_bidirectional_attention in (True, "all") or super().attends_both_ways

    @property
    def attention_scale(self) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer, layer % 2 == 0) else None

    def attention_shape(self, layer: int) -> AttentionShape:
        return replace(super().attention_shape(layer), soft_cap=self.attn_logit_softcapping or 0.0)


class Gemma2(Llama):
    """Llama with scaled embeddings, four norms in a block, and soft caps."""

    config_type: ClassVar[type[Gemma2Config]] = Gemma2Config
    activation = Activation.GATED_GELU
    has_zero_centered_norms = True

    def __init__(self, config: Gemma2Config, weights: Weights, max_model_len: int) -> None:
        self._embedding_scale = embedding_scale(config.hidden_size, weights)
        super().__init__(config, weights, max_model_len)
        if config.final_logit_softcapping and isinstance(self.head, SplitEmbedding):
            self.head.cap_logits(config.final_logit_softcapping)

    def lookup(self, ids: Tensor) -> Tensor:
        return scaled(self.head.backend, self._embedding_scale, super().lookup(ids))

    def block(self, weights: Weights, index: int) -> Block:
        return Block(
            self.norm(weights, "input_layernorm"),
            self.mixer(weights, index),
            self.norm(weights, "pre_feedforward_layernorm"),
            self.feed_forward(weights, index),
            after_attention=self.norm(weights, "post_attention_layernorm"),
            after_mlp=self.norm(weights, "post_feedforward_layernorm"),
        )


def embedding_scale(width: int, weights: Weights) -> float:
    """The factor on a table's rows, which transformers rounds to the weights' format."""
    return float(torch.tensor(width**0.5, dtype=weights.backend.dtype))
