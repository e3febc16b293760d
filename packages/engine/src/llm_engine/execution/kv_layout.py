"""Groups a model's caches, and lays them out in the one pool that the groups share."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import structlog
import torch
from torch import Tensor

from llm_engine.backends.buffers import LayerCache
from llm_engine.layers.mixer import Cache
from llm_engine.models.base import Model
from llm_engine.scheduling.cache.specs import CacheSpec
from llm_proto.errors import SetupError

log = structlog.get_logger()

_MOST_PADDING = 1 / 8

Groups = list[tuple[CacheSpec, list[int]]]  # of each: its spec, and the numbers of its caches


class KVLayout:
    """Says where each cache lies in the KV pool.

    Caches with equal specs form groups, and each group has its own block table. A block is one row,
    or page, in each of `depth` tensors of bytes, and serves whichever group it is given to. So
    there is one pool, however a model mixes its kinds of layer.

    Narrow caches share a page. Each sees the tensor as `packing` times more rows, from its own
    offset, and its group's table has the block numbers times that. So rows stay contiguous.
    """

    def __init__(self, caches: Sequence[Cache], block_size: int, groups: Groups) -> None:
        self.block_size = block_size
        self.specs = [spec for spec, _ in groups]  # for the scheduler, which is on rank 0
        self.drafter: KVLayout | None = None
        self.is_stored = True  # with a block, in a KV store
        self._caches, self._groups = caches, [numbers for _, numbers in groups]
        sizes = [cache.spec.block_bytes(block_size) for cache in caches]
        if any(len({sizes[number] for number in group}) > 1 for group in self._groups):
            raise SetupError(
                "This model has layers with KV of one size that its ranks would divide unequally. "
                "Lower --tensor-parallel-size."
            )
        self._page = page = math.lcm(*sizes)
        self.packing = [page // sizes[group[0]] if group else 1 for group in self._groups]
        self.depth = max(-(-len(g) // n) for g, n in zip(self._groups, self.packing, strict=True))
        self.block_bytes = self.depth * page

    @classmethod
    def of(
        cls, model: Model, block_size: int, whole: Model | None = None, layers: range | None = None
    ) -> Self:
        """Lay out a model's caches. A rank has some `layers` of the `whole`, but all its groups."""
        if not (caches := model.caches):
            raise no_cache()
        groups = _group((whole or model).caches, block_size)
        if whole is not None and layers is not None and len(caches) < len(whole.caches):
            first = sum(len(b.attention.caches) for b in whole.decoder.blocks[: layers.start])
            groups = _deal(whole.caches[first : first + len(caches)], groups)
        layout = cls(caches, block_size, groups)
        needed = sum(cache.spec.block_bytes(block_size) for cache in caches)
        if layout.block_bytes * len(groups) > 2 * needed and max(layout.packing) > 1:
            log.warning(
                "the layers' caches have sizes that fit together badly, and waste most of the pool",
                used=round(needed / (layout.block_bytes * len(groups)), 2),
            )
        return layout

    def add_drafter(self, caches: Sequence[Cache], is_stored: bool) -> None:
        """Deal a drafter's caches out among the groups, which makes each block larger."""
        if len({cache.spec.block_bytes(self.block_size) for cache in caches}) > 1:
            raise SetupError("A draft model's layers must all keep KV of one size.")
        count = len(self.specs)
        self.specs = [spec.keeping_all() for spec in self.specs]  # the drafter needs every block
        groups = [(s, list(range(i, len(caches), count))) for i, s in enumerate(self.specs)]
        self.drafter = KVLayout(caches, self.block_size, groups)
        self.drafter.is_stored = is_stored
        self.block_bytes += self.drafter.block_bytes

    def blocks_for(self, tokens: int) -> int:
        """The blocks that a sequence of that length is given, in all groups."""
        return sum(spec.blocks_for(tokens, self.block_size) for spec in self.specs)

    def tokens_in(self, blocks: int) -> int:
        """The longest sequence that so many blocks hold."""
        most = blocks * self.block_size
        return bisect.bisect_right(range(1, most + 1), blocks, key=self.blocks_for)

    def allocate(self, blocks: int) -> list[Tensor]:
        """Allocate the pool's tensors, each uint8 [blocks, page]."""
        first, *others = self._caches
        for before, cache in zip(self._caches, others, strict=False):
            if cache != before:  # only so that the backend can refuse it
                cache.allocate(1, self.block_size)
        rows = blocks * self._page // first.spec.block_bytes(self.block_size)
        tensors = (first.allocate(rows, self.block_size) for _ in range(self.depth))
        return [tensor.view(torch.uint8).view(blocks, self._page) for tensor in tensors]

    def views(self, tensors: list[Tensor], block_tables: Tensor) -> tuple[LayerCache, ...]:
        """Make each cache's typed view of a pool. `block_tables` is [groups, slots, blocks]."""
        views = {}
        for group, packing, table in zip(self._groups, self.packing, block_tables, strict=True):
            for place, number in enumerate(group):
                rows = tensors[place // packing].view(-1, self._page // packing)[place % packing :]
                views[number] = self._caches[number].view(rows, table, self.block_size)
        return tuple(views[number] for number in range(len(self._caches)))


def no_cache() -> SetupError:
    """The error for a rank with no cache, whose blocks would have no size."""
    return SetupError(
        "None of the layers of this model, or of one of its pipeline stages, keeps a cache. Each "
        "stage needs one that does, so lower any --pipeline-parallel-size."
    )


def _group(caches: Sequence[Cache], block_size: int) -> Groups:
    """Cut the caches of each spec into groups that fill about the same number of pages."""
    kinds: dict[CacheSpec, list[int]] = defaultdict(list)
    for number, cache in enumerate(caches):
        kinds[cache.spec].append(number)
    page = math.lcm(*(spec.block_bytes(block_size) for spec in kinds))
    packing = {spec: page // spec.block_bytes(block_size) for spec in kinds}
    depth = _group_depth([-(-len(kinds[spec]) // packing[spec]) for spec in kinds])
    groups = []
    # Those that keep all come first, since the first group stands for all when a gateway routes.
    for spec in sorted(kinds, key=lambda spec: spec != spec.keeping_all()):
        numbers, size = kinds[spec], depth * packing[spec]
        groups += [(spec, numbers[i : i + size]) for i in range(0, len(numbers), size)]
    return groups


def _deal(caches: Sequence[Cache], whole: Groups) -> Groups:
    """Give each of a pipeline stage's caches to the emptiest group of its kind."""
    groups: Groups = [(spec, []) for spec, _ in whole]
    for number, cache in enumerate(caches):
        min((numbers for spec, numbers in groups if spec == cache.spec), key=len).append(number)
    return groups


def _group_depth(counts: list[int]) -> int:
    """The deepest groups, and so the fewest tables, that waste little on unfilled groups."""
    return max(
        depth
        for depth in range(1, max(counts) + 1)
        if sum(-count % depth for count in counts) <= _MOST_PADDING * sum(counts)
    )
