"""Scales one shard's attention by its share of each head's softmax."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.kernels import EXACT

_TILE = 2048


def reweigh(x: Tensor, log_sums: Tensor, shard: int, shards: int) -> None:
    heads = log_sums.shape[1] // shards
    size = x.shape[1] // heads
    columns = triton.next_power_of_2(size)
    height = max(1, _TILE // columns)
    _reweigh[(triton.cdiv(len(x) * heads, height),)](
        *(x, log_sums, len(x), log_sums.stride(0), x.stride(0)),
        *(shard, shards, heads, size, height, columns),
        **EXACT,
    )


@triton.jit(do_not_specialize=["tokens", "sums_stride"])
def _reweigh(
    x: tl.tensor,
    log_sums: tl.tensor,  # [tokens, shards, heads]
    tokens: tl.tensor,
    sums_stride: tl.tensor,
    STRIDE: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Scales a tile, each row of which is one head of one token."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, column = (row // HEADS).to(tl.int64), row % HEADS, tl.arange(0, COLUMNS)[None, :]
    live, sums = token < tokens, log_sums + token * sums_stride + head
    own = tl.load(sums + SHARD * HEADS, live, 0.0)
    peak, total = own, tl.zeros((ROWS, 1), tl.float32)
    for shard in tl.static_range(SHARDS):
        peak = tl.maximum(peak, tl.load(sums + shard * HEADS, live, 0.0))
    for shard in tl.static_range(SHARDS):
        total += tl.exp(tl.load(sums + shard * HEADS, live, 0.0) - peak)
    at, inside = x + token * STRIDE + head * SIZE + column, live & (column < SIZE)
    tl.store(at, tl.load(at, inside, 0.0).to(tl.float32) * (tl.exp(own - peak) / total), inside)
