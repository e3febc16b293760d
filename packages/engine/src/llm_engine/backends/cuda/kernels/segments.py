"""The constants of an attention kernel, and how they cut a context into segments.

Each segment is summed by itself, and the segments are folded in order. They lie at fixed positions,
so a result has the same bits whether one program takes them all or each has its own.

Keys are numbered as their shard of the cache keeps them, and queries by their true positions.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Tiling:
    """The constants of an attention kernel."""

    kv_heads: int
    group: int  # query heads that share a KV head; they are rows of one tile
    size: int  # of a value, and of a key without its `rest`
    rest: int  # what a key has beyond that: in latent attention, its rotary part
    columns: int  # these two, up to a power of two
    rest_columns: int
    block: int
    pitch: int  # these three are those of `BlockLayout`
    planes: int
    values_at: int
    shard: int
    shards: int
    window: int  # 0 is none
    is_chunked: bool
    sees_ahead: bool
    scale: float  # to scores in base 2
    soft_cap: float  # of those; 0 is none
    rows: int  # queries in a tile
    keys: int  # in a turn of the loop
    segment: int  # keys in the first segment
    doubling: int  # after so many segments, they become twice as long
    folds_in_memory: bool  # since the registers hold only one result
    shares_rows: bool  # whether several groups of four warps have the same queries
    converts_fp8: bool


@triton.jit
def kept_before(position: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """How many of the earlier positions the shard keeps."""
    return (position + (T.shards - 1 - T.shard)) // T.shards


@triton.jit
def before_window(position: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The last position that the window of a query at this one leaves out. It may be negative."""
    return position - (position % T.window + 1 if T.is_chunked else T.window)


@triton.jit
def last_in_window(position: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The last position in the window of a query that attends both ways."""
    return (before_window(position, T) if T.is_chunked else position - 1) + T.window


@triton.jit
def first_key(position: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return (
        kept_before(tl.maximum(before_window(position, T) + 1, 0), T) if T.window else position * 0
    )


@triton.jit
def segment_of(key: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The number of the segment that has this key."""
    units = key // T.segment
    # A float's exponent is the logarithm of a whole number.
    doublings = ((units // T.doubling + 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return doublings * T.doubling + (units - (T.doubling << doublings) + T.doubling >> doublings)


@triton.jit
def segment_start(segment: tl.tensor, T: tl.constexpr) -> tl.tensor:
    doublings = segment // T.doubling
    return ((T.doubling + segment % T.doubling << doublings) - T.doubling) * T.segment


@triton.jit
def boundary_from(key: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The first start of a segment at or after this key, which is not 0."""
    return segment_start(segment_of(tl.maximum(key - 1, 0), T) + 1, T)
