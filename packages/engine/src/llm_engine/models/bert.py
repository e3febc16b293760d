"""BERT and RoBERTa: encoders, with each norm after its residual addition."""

from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.layers.attention import Attention
from llm_engine.layers.basic import Embedding
from llm_engine.layers.decoder import Block, Decoder
from llm_engine.layers.mixer import Cache
from llm_engine.layers.mlp import Mlp
from llm_engine.models.activations import Gelu, gelu
from llm_engine.models.base import Model, ModelConfig, Size
from llm_engine.models.weights import Weights
from llm_proto.request import Request, Tokens


class BertConfig(ModelConfig, kw_only=True):
    """The keys of a BERT config.json."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: float = 1e-12
    hidden_act: Gelu = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def __post_init__(self) -> None:
        if self.is_decoder or self.is_causal:
            raise ValueError("is_decoder and is_causal cannot be true")

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings


class RobertaConfig(BertConfig, kw_only=True):
    """The keys of a RoBERTa config.json."""

    pad_token_id: int = 1

    @property
    def context_length(self) -> int:
        """The number of positions that follow the padding token's id, where they begin."""
        return self.max_position_embeddings - self.pad_token_id - 1


class Bert(Model):
    """The BERT encoder, which has no output head."""

    config_type = BertConfig
    is_causal = False
    takes_first_rows = has_position_ids = True

    def __init__(self, config: BertConfig, weights: Weights, max_model_len: int) -> None:
        self.config, size = config, config.hidden_size
        body = weights.find("embeddings.word_embeddings.weight", "", "bert", "roberta")
        tables = body / "embeddings"
        self.head = self.embedding = tables.embedding("word_embeddings", config.vocab_size, size)
        positions = tables.read("position_embeddings.weight", config.max_position_embeddings, size)
        kinds = tables.read("token_type_embeddings.weight", config.type_vocab_size, size)
        # For each type, the positions of text and then any before them, which end with padding's.
        positions = positions.roll(config.context_length, 0)
        table = torch.cat([positions + kind for kind in kinds[:2]])
        self.positions = Embedding(weights.backend, table)
        first = tables.add_norm("LayerNorm", size, config.layer_norm_eps, layer_norm=True)
        layers = range(config.num_hidden_layers)
        self.decoder = Decoder([self.block(body / f"encoder.layer.{i}") for i in layers], first)

    @property
    def caches(self) -> list[Cache]:
        """The one cache that the layers use in turn, since a prompt is taken whole."""
        return super().caches[:1]

    def position_ids(self, request: Request) -> Tokens:
        ids = self._positions(request.prompt)
        if request.second_segment and self.config.type_vocab_size > 1:
            ids[request.second_segment :] += self.config.max_position_embeddings
        return ids

    def _positions(self, prompt: Tokens) -> Tokens:
        return np.arange(len(prompt), dtype=np.int32)

    def forward(self, batch: Batch) -> Tensor:
        tokens = self.embedding.lookup(batch.token_ids)
        assert batch.position_ids is not None
        positions = self.positions.lookup(batch.position_ids)
        gather, wanted = self.head.backend.gather, batch.first_rows
        x = self.decoder.final_norm(tokens, positions)  # here it comes first
        for block in self.decoder.blocks:
            assert block.attention_norm
            assert block.mlp_norm
            assert block.mlp
            assert isinstance(block.attention, Attention)
            mixed = block.attention.mix(x, batch)
            # Adapters go by the rows of tokens, so with any, all rows go on to the end.
            if wanted is not None and block is self.decoder.blocks[-1] and batch.adapters is None:
                x, mixed, wanted = gather(x, wanted), gather(mixed, wanted), None
            x = block.attention_norm(self._residual(x), block.attention.output(mixed, batch))
            x = block.mlp_norm(self._residual(x), block.mlp(x, batch))
        return x if wanted is None else gather(x, wanted)

    def _residual(self, x: Tensor) -> Tensor:
        """Returns `x` in float32. The norm adds to it only once the sublayer has read it."""
        return x if x.dtype == torch.float32 else self.head.backend.join([x], is_residual=True)

    def block(self, weights: Weights) -> Block:
        config = self.config
        size, inner = config.hidden_size, config.intermediate_size
        heads = config.num_attention_heads
        linear = partial(weights.linear, bias=True)
        norm = partial(weights.add_norm, size=size, eps=config.layer_norm_eps, layer_norm=True)
        return Block(
            norm("attention.output.LayerNorm"),
            Attention(
                weights.backend,
                0,
                AttentionShape(heads, heads, size // heads, (size // heads) ** -0.5),
                linear(
                    size, {f"attention.self.{name}": size for name in ("query", "key", "value")}
                ),
                linear(size, {"attention.output.dense": size}),
            ),
            norm("output.LayerNorm"),
            Mlp(
                linear(size, {"intermediate.dense": inner}, gelu(config.hidden_act)),
                linear(inner, {"output.dense": size}),
            ),
        )


class Roberta(Bert):
    """BERT whose positions begin after the padding token's id."""

    config_type = RobertaConfig
    config: RobertaConfig

    def _positions(self, prompt: Tokens) -> Tokens:
        """A padding token within a text has a row of its own, and is not counted."""
        is_text, padding = prompt != self.config.pad_token_id, self.config.max_position_embeddings
        return np.where(is_text, is_text.cumsum() - 1, padding - 1).astype(np.int32)
