"""BART: an encoder and a decoder with learned positions, and each norm after its addition."""

from functools import partial

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.basic import Embedding, PostNorm, scaled
from llm_engine.layers.cross_attention import CrossAttentionBlock
from llm_engine.layers.decoder import Block, Decoder
from llm_engine.models.activations import Gelu
from llm_engine.models.bart_layers import EPS, BartLayers
from llm_engine.models.base import Model, ModelConfig, Size
from llm_engine.models.input_encoder import TextEncoder
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError

_FIRST_POSITION = 2  # the row of position 0


class BartConfig(ModelConfig, kw_only=True):
    """The keys of a BART config.json."""

    d_model: Size = 1024
    encoder_layers: Size = 12
    encoder_attention_heads: Size = 16
    encoder_ffn_dim: Size = 4096
    decoder_layers: Size = 12
    decoder_attention_heads: Size = 16
    decoder_ffn_dim: Size = 4096
    max_position_embeddings: Size = 1024
    activation_function: Gelu = "gelu"
    scale_embedding: bool = False
    tie_word_embeddings: bool | None = True

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings


class Bart(Model):
    """The BART encoder and decoder."""

    config_type = BartConfig
    is_parallel = True
    task = "generate"

    def __init__(self, config: BartConfig, weights: Weights, max_model_len: int) -> None:
        self.config = config
        body = weights.find("encoder.layernorm_embedding.weight", "model", "")
        encoder, decoder = body / "encoder", body / "decoder"
        shared = body.find("weight", "shared", "decoder.embed_tokens", "encoder.embed_tokens")
        table, head = body.tables(shared, weights / "lm_head", config.tie_word_embeddings)
        self.embedding, self.head = body.vocabulary(table, head, config.vocab_size, config.d_model)
        stored = weights.checkpoint.stored_shape("final_logits_bias")
        if stored and weights.read("final_logits_bias", *stored).any():  # training leaves it zero
            raise SetupError("A BART model whose final_logits_bias is not zero is not supported.")
        layers = self._layers(config.encoder_attention_heads, config.encoder_ffn_dim)
        stack = Decoder(
            [self._block(layers, encoder, i) for i in range(config.encoder_layers)],
            self._norm_before(encoder, config.encoder_layers),
        )
        self.input_encoder = TextEncoder(
            stack,
            partial(self._embed, self._positions(encoder)),
            weights.shard.heads(layers.shape).shape,
            config.vocab_size,
            max_model_len,
        )
        self.positions = self._positions(decoder)
        self.decoder = decoder.decoder(
            config.decoder_layers,
            partial(self._decoder_block, decoder),
            partial(self._norm_before, decoder, config.decoder_layers),
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.decoder(*self._embed(self.positions, batch.token_ids, batch.positions), batch)

    def _embed(self, table: Embedding, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.config.d_model**0.5 if self.config.scale_embedding else 1
        return scaled(table.backend, scale, self.embedding.lookup(ids)), table.lookup(positions)

    def _positions(self, stack: Weights) -> Embedding:
        rows = self.config.max_position_embeddings + _FIRST_POSITION
        table = stack.read("embed_positions.weight", rows, self.config.d_model)
        return Embedding(stack.backend, table[_FIRST_POSITION:])

    def _layers(self, heads: int, inner: int) -> BartLayers:
        return BartLayers(self.config.d_model, heads, inner, self.config.activation_function)

    def _norm(self, weights: Weights, name: str) -> PostNorm:
        norm = weights.norm(name, self.config.d_model, EPS, layer_norm=True)
        return PostNorm(weights.backend, norm)

    def _norm_before(self, stack: Weights, layer: int) -> PostNorm:
        name = f"layers.{layer - 1}.final_layer_norm" if layer else "layernorm_embedding"
        return self._norm(stack, name)

    def _block(self, layers: BartLayers, stack: Weights, layer: int) -> Block:
        weights, before = stack / f"layers.{layer}", self._norm_before(stack, layer)
        return layers.block(weights, before, self._norm(weights, "self_attn_layer_norm"))

    def _decoder_block(self, stack: Weights, layer: int) -> Block:
        layers = self._layers(self.config.decoder_attention_heads, self.config.decoder_ffn_dim)
        plain, weights = self._block(layers, stack, layer), stack / f"layers.{layer}"
        assert plain.mlp_norm
        return CrossAttentionBlock(
            plain.attention_norm,
            plain.attention,
            self._norm(weights, "encoder_attn_layer_norm"),
            plain.mlp,
            cross_norm=plain.mlp_norm,
            cross=layers.cross(weights),
        )
