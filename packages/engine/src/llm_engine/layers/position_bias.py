"""T5's relative position bias: a learned score for each head and each bucket of distances."""

import math

import torch
from torch import Tensor


def bucketed_bias(table: Tensor, max_distance: int, both_ways: bool) -> Tensor:
    """Returns `LayerCache.position_bias` for a table of [buckets, heads].

    Half of a direction's buckets hold one distance each. The others widen geometrically, and the
    last has everything from `max_distance` on. Keys ahead have the table's second half, if any do.
    """
    offsets = torch.arange(-max_distance, max_distance + 1, device=table.device)
    buckets = len(table) // 2 if both_ways else len(table)
    distances, exact = offsets.abs() if both_ways else (-offsets).clamp(min=0), buckets // 2
    # In float32 and in this order, as in training: some distances lie on the edge of a bucket.
    shares = (distances.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    wide = (exact + (shares * (buckets - exact)).long()).clamp(max=buckets - 1)
    rows = distances.where(distances < exact, wide) + both_ways * buckets * (offsets > 0)
    return table[rows].T.float().contiguous()
