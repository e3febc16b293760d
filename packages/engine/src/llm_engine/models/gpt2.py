"""GPT-2: learned positions, layer norms, and weights stored transposed."""

from functools import partial
from typing import ClassVar

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.layers.decoder import Block
from llm_engine.models.activations import Gelu, gelu
from llm_engine.models.base import Model, ModelConfig, Size
from llm_engine.models.weights import Weights


class Gpt2Config(ModelConfig, kw_only=True):
    """The keys of a GPT-2 config.json."""

    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    n_embd: Size
    n_head: Size
    n_layer: Size
    n_inner: Size | None = None
    n_positions: Size = 1024
    activation_function: Gelu = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @property
    def context_length(self) -> int:
        return self.n_positions


class Gpt2(Model):
    """The GPT-2 decoder."""

    config_type = Gpt2Config
    is_parallel = True

    def __init__(self, config: Gpt2Config, weights: Weights, max_model_len: int) -> None:
        self.config = config
        hidden = config.n_embd
        body = weights.find("wpe.weight", "transformer", "")
        table, head = body.tables(body / "wte", weights / "lm_head", config.tie_word_embeddings)
        # A few of its final hidden states are in the hundreds.
        self.embedding, self.head = body.vocabulary(
            table, None if config.embeds else head, config.vocab_size, hidden, is_exact=True
        )
        self.positions = body.embedding("wpe", config.n_positions, hidden)
        self.decoder = body.decoder(
            config.n_layer,
            lambda i: self.block(body / f"h.{i}", i),
            lambda: body.add_norm("ln_f", hidden, config.layer_norm_epsilon, layer_norm=True),
        )

    def forward(self, batch: Batch) -> Tensor:
        tokens = self.embedding.lookup(batch.token_ids)
        return self.decoder(tokens, self.positions.lookup(batch.positions), batch)

    def block(self, weights: Weights, index: int) -> Block:
        config = self.config
        hidden, heads = config.n_embd, config.n_head
        inner, size = config.n_inner or 4 * hidden, hidden // heads
        scale = size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        up, activation = {"mlp.c_fc": inner}, gelu(config.activation_function)
        norm = partial(weights.add_norm, eps=config.layer_norm_epsilon, layer_norm=True)
        return Block(
            norm("ln_1", hidden),
            weights.attention(
                index,
                AttentionShape(heads, heads, size, scale),
                hidden,
                {"attn.c_attn": 3 * hidden},
                {"attn.c_proj": hidden},
                biases=(True, True),
                transposed=True,
            ),
            norm("ln_2", hidden),
            weights.mlp(hidden, up, "mlp.c_proj", activation, bias=True, transposed=True),
        )
