"""BART: an encoder and a decoder with learned positions, and each norm after its addition."""

from functools import partial

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.layers.basic import Embedding, PostNorm, scaled
from llm_engine.layers.cross_attention import CrossAttentionBlock
from llm_engine.layers.decoder import Block, Decoder
from llm_engine.models.activations import Gelu, gelu
from llm_engine.models.base import Model, ModelConfig, Size
from llm_engine.models.encoder_decoder import cross_attention
from llm_engine.models.input_encoder import TextEncoder
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError

_MODULES = "q_proj", "k_proj", "v_proj", "out_proj"
_FIRST_POSITION = 2  # the row of position 0
_EPS = 1e-5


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
        heads, inner = config.encoder_attention_heads, config.encoder_ffn_dim
        stack = Decoder(
            [self._block(encoder, i, heads, inner) for i in range(config.encoder_layers)],
            self._norm_before(encoder, config.encoder_layers),
        )
        self.input_encoder = TextEncoder(
            stack,
            partial(self._embed, self._positions(encoder)),
            weights.shard.heads(self._shape(heads)).shape,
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

    def _shape(self, heads: int) -> AttentionShape:
        size = self.config.d_model // heads
        return AttentionShape(heads, heads, size, size**-0.5)

    def _norm(self, weights: Weights, name: str) -> PostNorm:
        norm = weights.norm(name, self.config.d_model, _EPS, layer_norm=True)
        return PostNorm(weights.backend, norm)

    def _norm_before(self, stack: Weights, layer: int) -> PostNorm:
        name = f"layers.{layer - 1}.final_layer_norm" if layer else "layernorm_embedding"
        return self._norm(stack, name)

    def _block(self, stack: Weights, layer: int, heads: int, inner: int) -> Block:
        weights, size = stack / f"layers.{layer}", self.config.d_model
        qkv, output = dict.fromkeys(_MODULES[:3], size), {_MODULES[3]: size}
        activation = gelu(self.config.activation_function)
        return Block(
            self._norm_before(stack, layer),
            (weights / "self_attn").attention(
                0, self._shape(heads), size, qkv, output, biases=(True, True)
            ),
            self._norm(weights, "self_attn_layer_norm"),
            weights.mlp(size, {"fc1": inner}, "fc2", activation, bias=True),
        )

    def _decoder_block(self, stack: Weights, layer: int) -> Block:
        config, weights = self.config, stack / f"layers.{layer}"
        heads, size = config.decoder_attention_heads, config.d_model
        plain, shape = self._block(stack, layer, heads, config.decoder_ffn_dim), self._shape(heads)
        assert plain.mlp_norm
        return CrossAttentionBlock(
            plain.attention_norm,
            plain.attention,
            self._norm(weights, "encoder_attn_layer_norm"),
            plain.mlp,
            cross_norm=plain.mlp_norm,
            cross=cross_attention(weights / "encoder_attn", shape, size, _MODULES, _MODULES),
        )
