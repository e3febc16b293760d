"""MPNet: RoBERTa with T5's relative position bias, and no token types."""

from typing import Literal

from torch import Tensor

from llm_engine.layers.position_bias import bucketed_bias
from llm_engine.models.bert import BertModules, Roberta, RobertaConfig
from llm_engine.models.weights import Weights

_BUCKETS, _MAX_DISTANCE = 32, 128


class MPNetConfig(RobertaConfig, kw_only=True):
    """The keys of an MPNet config.json. transformers computes with these values in any case."""

    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32


class MPNet(Roberta):
    """The MPNet encoder."""

    config_type = MPNetConfig
    modules = BertModules(
        bodies=("mpnet",),
        token_types=None,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def position_bias(self, body: Weights) -> Tensor:
        heads = self.config.num_attention_heads
        table = body.read("encoder.relative_attention_bias.weight", _BUCKETS, heads)
        return body.on_device(bucketed_bias(table, _MAX_DISTANCE, both_ways=True))
