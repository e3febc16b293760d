"""Which part of a model one rank holds."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.groups import ALONE, Group
from llm_proto.errors import SetupError

_UNIT = 32  # rows or columns, of which every backend's kernels take whole multiples best


class HeadShard(NamedTuple):
    """A rank's part of an attention layer."""

    shape: AttentionShape  # what it attends with: under context parallelism, its group's heads
    queries: range  # the heads that it projects, to and from
    keys: range
    counts: tuple[int, ...]  # how many such query heads each rank of its context group has


class Split(NamedTuple):
    """A rank's part of a run of heads or channels."""

    own: range
    total: int

    def times(self, size: int) -> "Split":
        """The channels of these heads."""
        return Split(widened(self.own, size), self.total * size)


@dataclass(frozen=True)
class Shard:
    """The part of a model that one rank holds: by default, all of it."""

    tensor: Group = ALONE
    context: Group = ALONE  # neighbours within `tensor`
    pipeline: Group = ALONE
    layers: range | None = None  # of its stage
    has_whole_experts: bool = False

    @property
    def is_first(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def parts(self, total: int, what: str) -> list[range]:
        """Divides so many rows or columns among the tensor-parallel ranks."""
        size = self.tensor.size
        return divide(total, size, what, _UNIT if total >= _UNIT * size else 1)

    def part(self, total: int, what: str) -> range:
        return self.parts(total, what)[self.tensor.rank]

    def split(self, total: int, what: str) -> Split:
        return Split(self.part(total, what), total)

    def grouped(
        self, heads: int, groups: int, what: str, rank: int | None = None
    ) -> tuple[Split, Split]:
        """Returns a rank's heads of a recurrent layer, and the groups that serve them.

        A group serves adjacent heads, as a KV head does. `what` names the heads of one.
        """
        rank = self.tensor.rank if rank is None else rank
        own, shared = _grouped(heads, groups, rank, self.tensor.size, what)
        return Split(own, heads), Split(shared, groups)

    def heads(self, whole: AttentionShape, rank: int | None = None) -> HeadShard:
        """Returns a rank's heads. Query heads go with their KV head, which ranks may share.

        They share one where the KV heads are too few.
        """
        shards = self.context.size
        rank, shard = (
            (self.tensor.rank, self.context.rank) if rank is None else (rank, rank % shards)
        )
        place = rank // shards, self.tensor.size // shards
        queries, keys = _grouped(whole.heads, whole.kv_heads, *place, "query heads of a KV head")
        parts = divide(len(queries), shards, "query heads of a context-parallel group")
        shape = replace(whole, heads=len(queries), kv_heads=len(keys), shards=shards, shard=shard)
        return HeadShard(shape, queries[as_slice(parts[shape.shard])], keys, tuple(map(len, parts)))


def _grouped(heads: int, groups: int, rank: int, ranks: int, what: str) -> tuple[range, range]:
    """A rank's heads and their groups: whole groups if there are enough, or else part of one."""
    each = heads // groups
    if groups >= ranks:
        own = divide(groups, ranks, "groups")[rank]
        return widened(own, each), own
    sharers = divide(ranks, groups, "ranks")
    group = next(group for group, those in enumerate(sharers) if rank in those)
    part = divide(each, len(sharers[group]), what)[sharers[group].index(rank)]
    return widened(part, 1, group * each), range(group, group + 1)


def side_by_side(*splits: Split) -> list[range]:
    """Returns a rank's rows of a fused projection or convolution, whose parts are split so."""
    starts = accumulate((split.total for split in splits), initial=0)
    return [widened(split.own, 1, start) for split, start in zip(splits, starts, strict=False)]


def divide(total: int, count: int, what: str, unit: int = 1) -> list[range]:
    """Splits a range as evenly as can be, in multiples of `unit` but for the last part."""
    if total < count:
        raise SetupError(
            f"The model cannot be divided so finely: {count} ranks would share {total} {what}. "
            "Lower --tensor-parallel-size, or use --pipeline-parallel-size."
        )
    edges = [total // unit * i // count * unit for i in range(count)]
    return [range(*pair) for pair in pairwise([*edges, total])]


def widened(heads: range, size: int, offset: int = 0) -> range:
    """Returns the rows or columns of these heads."""
    return range(offset + heads.start * size, offset + heads.stop * size)


def as_slice(part: range) -> slice:
    return slice(part.start, part.stop)
