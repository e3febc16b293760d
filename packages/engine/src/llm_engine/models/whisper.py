"""Whisper: an encoder of sound and a decoder of text, in BART's layout but with norms first."""

from functools import partial
from typing import Literal

import msgspec
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.basic import AddNorm
from llm_engine.layers.cross_attention import CrossAttentionBlock
from llm_engine.layers.decoder import Block, Decoder
from llm_engine.models.activations import Gelu
from llm_engine.models.bart_layers import EPS, BartLayers
from llm_engine.models.base import Model, ModelConfig, Size
from llm_engine.models.speech_encoder import SpeechEncoder
from llm_engine.models.weights import Weights

_BIASED = "q_proj", "v_proj", "out_proj"


class WhisperFeatures(msgspec.Struct, frozen=True):
    """The keys of preprocessor_config.json that have only one value here."""

    sampling_rate: Literal[16000] = 16000
    n_fft: Literal[400] = 400
    hop_length: Literal[160] = 160


class WhisperConfig(ModelConfig, kw_only=True):
    """The keys of a Whisper config.json."""

    num_mel_bins: Size = 80
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    d_model: Size = 384
    encoder_layers: Size = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_layers: Size = 4
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    activation_function: Gelu = "gelu"
    tie_word_embeddings: bool | None = True
    preprocessor: WhisperFeatures = WhisperFeatures()

    @property
    def context_length(self) -> int:
        return self.max_target_positions


class Whisper(Model):
    """Whisper of any size, and the models that are distilled from it."""

    config_type = WhisperConfig
    is_parallel = True
    task = "transcribe"

    def __init__(self, config: WhisperConfig, weights: Weights, max_model_len: int) -> None:
        self.config, size = config, config.d_model
        body = weights.find("encoder.conv1.weight", "model", "")
        encoder, decoder = body / "encoder", body / "decoder"
        tied = config.tie_word_embeddings
        table, head = body.tables(decoder / "embed_tokens", weights / "proj_out", tied)
        self.embedding, self.head = body.vocabulary(table, head, config.vocab_size, size)
        layers = self._layers(config.encoder_attention_heads, config.encoder_ffn_dim)
        stored = [encoder / f"layers.{i}" for i in range(config.encoder_layers)]
        self.input_encoder = SpeechEncoder(
            encoder,
            Decoder([self._block(layers, each) for each in stored], self._norm(encoder)),
            weights.shard.heads(layers.shape).shape,
            config.num_mel_bins,
            config.max_source_positions,
        )
        self.positions = decoder.embedding("embed_positions", config.max_target_positions, size)
        self.decoder = decoder.decoder(
            config.decoder_layers,
            lambda layer: self._decoder_block(decoder / f"layers.{layer}"),
            partial(self._norm, decoder),
        )

    def forward(self, batch: Batch) -> Tensor:
        tokens = self.embedding.lookup(batch.token_ids)
        return self.decoder(tokens, self.positions.lookup(batch.positions), batch)

    def _layers(self, heads: int, inner: int) -> BartLayers:
        config = self.config
        return BartLayers(config.d_model, heads, inner, config.activation_function, _BIASED)

    def _norm(self, weights: Weights, name: str = "layer_norm") -> AddNorm:
        return weights.add_norm(name, self.config.d_model, EPS, layer_norm=True)

    def _block(self, layers: BartLayers, weights: Weights) -> Block:
        norm = partial(self._norm, weights)
        return layers.block(weights, norm("self_attn_layer_norm"), norm("final_layer_norm"))

    def _decoder_block(self, weights: Weights) -> Block:
        layers = self._layers(self.config.decoder_attention_heads, self.config.decoder_ffn_dim)
        return CrossAttentionBlock(
            **vars(self._block(layers, weights)),
            cross_norm=self._norm(weights, "encoder_attn_layer_norm"),
            cross=layers.cross(weights),
        )
