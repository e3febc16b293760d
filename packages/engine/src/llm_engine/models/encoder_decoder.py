"""Builds the cross-attention of an encoder-decoder family."""

from collections.abc import Collection

from llm_engine.backends.buffers import AttentionShape
from llm_engine.layers.cross_attention import CrossAttention
from llm_engine.layers.sharding import widened
from llm_engine.models.weights import Weights


def cross_attention(
    weights: Weights,
    whole: AttentionShape,
    size: int,
    modules: tuple[str, str, str, str],
    biased: Collection[str] = (),
) -> CrossAttention:
    """Build this rank's heads, from the modules of queries, keys, values and output.

    Those that are `biased` have a bias.
    """
    (query, key, value, output), heads = modules, weights.shard.heads(whole)
    width, own = whole.heads * whole.head_size, widened(heads.queries, whole.head_size)
    kv_width = whole.kv_heads * whole.head_size
    rows = [widened(heads.keys, whole.head_size, start) for start in (0, kv_width)]
    kv = dict.fromkeys((key, value), kv_width)
    return CrossAttention(
        weights.backend,
        0,
        heads.shape,
        weights.linear(size, {query: width}, bias=query in biased, rows=[own]),
        weights.linear(width, {output: size}, bias=output in biased, columns=own),
        keys_and_values=weights.linear(size, kv, bias=kv.keys() & biased, rows=rows),
    )
