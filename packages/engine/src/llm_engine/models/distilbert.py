"""DistilBERT: BERT under other names, with no token types."""

from typing import ClassVar

from llm_engine.models.bert import Bert, BertConfig, BertModules


class DistilBertConfig(BertConfig, kw_only=True):
    """The keys of a DistilBERT config.json."""

    aliases: ClassVar[dict[str, str]] = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "activation": "hidden_act",
    }


class DistilBert(Bert):
    """The DistilBERT encoder. A checkpoint stores its positions even if they are sinusoids."""

    config_type = DistilBertConfig
    modules = BertModules(
        bodies=("distilbert",),
        token_types=None,
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
