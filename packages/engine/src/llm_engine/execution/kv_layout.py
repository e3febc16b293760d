"""Groups a model's caches, and lays them out in the one pool that the groups share."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Self

import structlog
import torch
from torch import Tensor

from llm_engine.backends.buffers import LayerCache
from llm_engine.backends.states import FIRST_CHECKPOINT, LANES
from llm_engine.execution.recurrent_state import STATE_ALIGNMENT, StateLayout
from llm_engine.layers.mixer import Cache
from llm_engine.models.base import Model
from llm_engine.scheduling.cache.recurrent import StateSpec
from llm_engine.scheduling.cache.specs import CacheSpec, CrossAttentionSpec
from llm_proto.errors import SetupError

log = structlog.get_logger()

_MOST_PADDING = 1 / 8
_ANY_LENGTH = 2**31 - 1
BLOCKS_A_STATE = 32  # where no KV sets a block's size; so rounding up wastes little

Groups = list[tuple[CacheSpec, list[int]]]  # of each: its spec, and the numbers of its caches


class KVLayout:
    """Says where each cache lies in the KV pool.

    Caches with equal specs form groups, and each group has its own block table. A block is one row,
    or page, in each of `depth` tensors of bytes, and serves whichever group it is given to. So
    there is one pool, however a model mixes its kinds of layer.

    Narrow caches share a page. Each sees the tensor as `packing` times more rows, from its own
    offset, and its group's table has the block numbers times that. So rows stay contiguous.

    A sequence's recurrent states take whole blocks of the same pool, wherever those lie. The groups
    of cross-attention come last, and their tables are as long as the encoder's input.
    """

    def __init__(
        self, caches: Sequence[Cache], block_size: int, groups: Groups, alignment: int = 1
    ) -> None:
        """A page is a multiple of `alignment` bytes."""
        self.block_size = block_size
        # For the scheduler, which is on rank 0.
        self.specs = [spec for spec, _ in groups if not isinstance(spec, CrossAttentionSpec)]
        self.cross_specs = [spec for spec, _ in groups[len(self.specs) :]]
        self.encoder_tokens = 0  # of the longest input
        self.drafter: KVLayout | None = None
        self.is_stored = True  # with a block, in a KV store
        self.states: StateLayout | None = None
        self.state_spec: StateSpec | None = None  # for the scheduler
        self._caches, self._groups = caches, [numbers for _, numbers in groups]
        sizes = [cache.spec.block_bytes(block_size) for cache in caches]
        if any(len({sizes[number] for number in group}) > 1 for group in self._groups):
            raise SetupError(
                "This model has layers with KV of one size that its ranks would divide unequally. "
                "Lower --tensor-parallel-size."
            )
        self.page = page = math.lcm(*sizes, alignment)
        self.packing = [page // sizes[group[0]] if group else 1 for group in self._groups]
        depths = (-(-len(g) // n) for g, n in zip(self._groups, self.packing, strict=True))
        self.depth = max(depths, default=0)

    @classmethod
    def of(
        cls, model: Model, block_size: int, whole: Model | None = None, layers: range | None = None
    ) -> Self:
        """Lay out a model's caches. A rank has some `layers` of the `whole`, but all its groups."""
        has_states = bool((whole or model).states)
        if not (caches := model.caches) and not has_states:
            raise no_cache()
        groups = _group((whole or model).caches, block_size)
        if whole is not None and layers is not None and len(caches) < len(whole.caches):
            first = sum(len(b.caches) for b in whole.decoder.blocks[: layers.start])
            groups = _deal(whole.caches[first : first + len(caches)], groups)
        layout = cls(caches, block_size, groups, STATE_ALIGNMENT if has_states else 1)
        layout.encoder_tokens = model.input_encoder.most_tokens if model.input_encoder else 0
        needed = sum(cache.spec.block_bytes(block_size) for cache in caches)
        if layout.block_bytes * len(groups) > 2 * needed and max(layout.packing) > 1:
            log.warning(
                "the layers' caches have sizes that fit together badly, and waste most of the pool",
                used=round(needed / (layout.block_bytes * len(groups)), 2),
            )
        return layout

    def add_drafter(self, caches: Sequence[Cache], is_stored: bool) -> None:
        """Deal a drafter's caches out among the groups, which makes each block larger.

        A group that gets one must keep every block. Those that do so anyway come first.
        """
        if len({cache.spec.block_bytes(self.block_size) for cache in caches}) > 1:
            raise SetupError("A draft model's layers must all keep KV of one size.")
        if not (count := len(self.specs)):
            raise SetupError(
                "--speculative-config: this model has no attention, and so no block tables for a "
                "drafter that keeps KV. Use the method ngram."
            )
        self.specs[: len(caches)] = [spec.keeping_all() for spec in self.specs[: len(caches)]]
        groups = [(s, list(range(i, len(caches), count))) for i, s in enumerate(self.specs)]
        self.drafter = KVLayout(caches, self.block_size, groups)
        self.drafter.is_stored = is_stored

    def add_states(self, states: StateLayout, largest: Callable[[int], int]) -> None:
        """Count the blocks of a sequence's states, once any drafter is added.

        `largest` gives the largest of all ranks' numbers. A state has as many blocks on each, so a
        pipeline stage with more state than KV makes its blocks larger.
        """
        most = largest(states.checkpoint_bytes)
        unit = largest(self.state_depth * self.page) or _aligned(most / BLOCKS_A_STATE)
        checkpoint = -(-most // unit)
        size = _aligned(max(states.checkpoint_bytes / checkpoint, 1))
        if not self._caches:
            self.page = size
        self.depth += max(-(-size // self.page) - self.state_depth, 0)
        live = largest(-(-states.live_bytes // (self.state_depth * self.page)))
        self.states = states
        self.state_spec = StateSpec(max(live, checkpoint), checkpoint, LANES - FIRST_CHECKPOINT)

    @property
    def block_bytes(self) -> int:
        return self.depth * self.page + (self.drafter.block_bytes if self.drafter else 0)

    @property
    def state_depth(self) -> int:
        """The pages of a block that a state can use. Those of an MTP head are among them."""
        drafter = self.drafter
        if drafter and drafter.is_stored and drafter.page == self.page and self._caches:
            return self.depth + drafter.depth
        return self.depth

    def table_lengths(self, tokens: int) -> list[int]:
        """Each group's blocks for a sequence of that length, with the longest encoder input."""
        size, encoded = self.block_size, self.encoder_tokens
        own = [spec.blocks_for(tokens, size) for spec in self.specs]
        return own + [spec.blocks_for(encoded, size) for spec in self.cross_specs]

    def blocks_for(self, tokens: int) -> int:
        """The blocks that a sequence of that length needs, in all groups and for its state."""
        kv = sum(self.table_lengths(tokens))
        return kv + (self.state_spec.blocks if self.state_spec else 0)

    def tokens_in(self, blocks: int) -> int:
        """The longest sequence that so many blocks hold."""
        most = blocks * self.block_size if self.specs else _ANY_LENGTH
        return bisect.bisect_right(range(1, most + 1), blocks, key=self.blocks_for)

    def check(self) -> None:
        """Let the backend refuse each kind of cache."""
        for cache, _ in itertools.groupby(self._caches):
            cache.allocate(1, self.block_size)

    def allocate(self, blocks: int) -> list[Tensor]:
        """Allocate the pool's tensors, each uint8 [blocks, page]."""
        first = self._caches[0]
        rows = blocks * self.page // first.spec.block_bytes(self.block_size)
        tensors = (first.allocate(rows, self.block_size) for _ in range(self.depth))
        return [tensor.view(torch.uint8).view(blocks, self.page) for tensor in tensors]

    def views(self, tensors: list[Tensor], block_tables: Tensor) -> tuple[LayerCache, ...]:
        """Make each cache's typed view of a pool. `block_tables` is [groups, slots, blocks]."""
        views = {}
        for group, packing, table in zip(self._groups, self.packing, block_tables, strict=True):
            for place, number in enumerate(group):
                rows = tensors[place // packing].view(-1, self.page // packing)[place % packing :]
                views[number] = self._caches[number].view(rows, table, self.block_size)
        return tuple(views[number] for number in range(len(self._caches)))


def no_cache() -> SetupError:
    """The error for a rank with no cache, whose blocks would have no size."""
    return SetupError(
        "None of the layers of this model, or of one of its pipeline stages, keeps a cache. Each "
        "stage needs one that does, so lower any --pipeline-parallel-size."
    )


def _aligned(size: float) -> int:
    return math.ceil(size / STATE_ALIGNMENT) * STATE_ALIGNMENT


def _group(caches: Sequence[Cache], block_size: int) -> Groups:
    """Cut the caches of each spec into groups that fill about the same number of pages."""
    if not caches:
        return []
    kinds: dict[CacheSpec, list[int]] = defaultdict(list)
    for number, cache in enumerate(caches):
        kinds[cache.spec].append(number)
    page = math.lcm(*(spec.block_bytes(block_size) for spec in kinds))
    packing = {spec: page // spec.block_bytes(block_size) for spec in kinds}
    depth = _group_depth({spec: -(-len(kinds[spec]) // packing[spec]) for spec in kinds})
    groups = []
    # Those that keep all come first, since the first group stands for all when a gateway routes.
    for spec in sorted(
        kinds, key=lambda s: (isinstance(s, CrossAttentionSpec), s != s.keeping_all())
    ):
        numbers, size = kinds[spec], depth * packing[spec]
        groups += [(spec, numbers[i : i + size]) for i in range(0, len(numbers), size)]
    return groups


def _deal(caches: Sequence[Cache], whole: Groups) -> Groups:
    """Give each of a pipeline stage's caches to the emptiest group of its kind."""
    groups: Groups = [(spec, []) for spec, _ in whole]
    for number, cache in enumerate(caches):
        min((numbers for spec, numbers in groups if spec == cache.spec), key=len).append(number)
    return groups


def _group_depth(pages: dict[CacheSpec, int]) -> int:
    """The deepest groups, and so the fewest tables, that waste little on unfilled groups.

    That must hold for a long sequence too, whose blocks are mostly of the groups that keep all.
    """
    kept = [count for spec, count in pages.items() if spec == spec.keeping_all()]
    return max(
        depth
        for depth in range(1, max(pages.values()) + 1)
        if all(
            sum(-count % depth for count in counts) <= _MOST_PADDING * sum(counts)
            for counts in (list(pages.values()), kept)
        )
    )
