"""Reads one rank's share of the parts that only some attention layers have.

`weights` are the attention module's, and `whole` is the layer's shape before ranks divide it.
"""

import torch
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.ops.joint_norm import JointNorm
from llm_engine.layers.attention import QKNorm
from llm_engine.layers.basic import Linear
from llm_engine.layers.sharding import Split, widened
from llm_engine.models.weights import Weights


def read_sinks(weights: Weights, whole: AttentionShape, name: str) -> Tensor:
    """Returns `Attention.sinks`, from the tensor `name`."""
    heads = weights.shard.heads(whole)
    first = heads.queries.start - sum(heads.counts[: heads.shape.shard])
    return weights.vector(name, Split(range(first, first + heads.shape.heads), whole.heads))


def read_softplus_gate(
    weights: Weights, whole: AttentionShape, inputs: int, name: str, is_by_head: bool
) -> Linear:
    """Returns `Attention.softplus_gate`, from the module `name`."""
    each = 1 if is_by_head else whole.value_size
    rows = widened(weights.shard.heads(whole).queries, each)
    maker = weights.unrounded() if is_by_head else weights  # so few rows would save nothing
    return maker.linear(inputs, {name: whole.heads * each}, rows=[rows])


def read_qk_norm(
    weights: Weights, whole: AttentionShape, names: tuple[str, str], eps: float
) -> QKNorm:
    """Returns `Attention.qk_norm`, from the modules of the queries' norm and of the keys'."""
    shard, heads, size = weights.shard, weights.shard.heads(whole), whole.head_size
    splits = Split(heads.queries, whole.heads), Split(heads.keys, whole.kv_heads)
    queries, keys = (
        weights.vector(f"{name}.weight", split.times(size))
        for name, split in zip(names, splits, strict=True)
    )
    every = (shard.heads(whole, rank).keys for rank in range(shard.tensor.size))
    copies = sum(theirs == heads.keys for theirs in every)
    totals = whole.heads * size, copies * whole.kv_heads * size
    norm = JointNorm(torch.cat([queries, keys]), len(queries), len(keys), *totals, eps)
    return QKNorm(weights.backend, norm, shard.tensor)
