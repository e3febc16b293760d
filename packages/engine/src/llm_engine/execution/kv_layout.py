"""Groups a model's layers, and allocates the KV pool that the groups share."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, LayerCache
from llm_engine.backends.contract import Backend
from llm_proto.errors import SetupError

_MOST_PADDING = 1 / 8


class KVLayout:
    """Like layers form groups of `depth`, and each group has its own block table.

    A block is one row in each of `depth` tensors, and serves whichever group it is given to. So
    there is one pool, however the model mixes its kinds of layer.
    """

    def __init__(
        self,
        backend: Backend,
        shapes: Sequence[AttentionShape],
        block_size: int,
        groups: list[list[int]] | None = None,
        is_stored: bool = True,
        whole: Sequence[AttentionShape] = (),
    ) -> None:
        """A pipeline stage has some `shapes` of the `whole` model, but all of its groups."""
        self.backend = backend
        self.shapes = shapes
        self.block_size = block_size
        self.is_stored = is_stored  # with a block, in a KV store
        self.drafter: KVLayout | None = None
        widths = {shape.width for shape in shapes}
        if len(widths) > 1:
            raise SetupError("Models whose layers keep KV of different sizes are not supported.")
        whole = whole or shapes
        self._windows = [whole[layers[0]].window for layers in _group(whole)]
        is_part = len(shapes) < len(whole)
        self.groups = groups or (_deal(shapes, self._windows) if is_part else _group(shapes))
        self._own_size = block_size // shapes[0].shards  # the positions of a block that it keeps
        self.depth = max(map(len, self.groups))
        self.block_bytes = self.depth * widths.pop() * self._own_size * backend.kv_dtype.itemsize

    def add_drafter(self, shapes: Sequence[AttentionShape], is_stored: bool) -> None:
        """Its layers are dealt out among the groups, and make each block larger."""
        count = len(self.groups)
        groups = [list(range(first, len(shapes), count)) for first in range(count)]
        self.drafter = KVLayout(self.backend, shapes, self.block_size, groups, is_stored)
        self.block_bytes += self.drafter.block_bytes

    @property
    def windows(self) -> list[int | None]:
        """Of each group. A drafter's layers share the groups' blocks, and need them all."""
        return [None if self.drafter else window for window in self._windows]

    def tokens_in(self, blocks: int) -> int:
        return blocks // len(self.groups) * self.block_size

    def allocate(self, blocks: int) -> list[Tensor]:
        return [
            self.backend.allocate_kv(self.shapes[0], blocks, self._own_size)
            for _ in range(self.depth)
        ]

    def caches(self, tensors: list[Tensor], block_tables: Tensor) -> tuple[LayerCache, ...]:
        """Each layer's view of a pool. `block_tables` is [groups, slots, blocks]."""
        caches = {
            layer: LayerCache(self.shapes[layer], self._own_size, tensor, table)
            for layers, table in zip(self.groups, block_tables, strict=True)
            for layer, tensor in zip(layers, tensors, strict=False)
        }
        return tuple(caches[layer] for layer in range(len(self.shapes)))


def _group(shapes: Sequence[AttentionShape]) -> list[list[int]]:
    kinds = defaultdict(list)
    for layer, shape in enumerate(shapes):
        kinds[shape.window].append(layer)
    depth = _group_depth([len(layers) for layers in kinds.values()])
    # Full attention comes first, since the first group stands for all in what a gateway is told.
    ordered = [kinds[window] for window in sorted(kinds, key=bool)]
    return [layers[i : i + depth] for layers in ordered for i in range(0, len(layers), depth)]


def _deal(shapes: Sequence[AttentionShape], windows: list[int | None]) -> list[list[int]]:
    """Each layer goes to the emptiest group of its kind."""
    groups: list[list[int]] = [[] for _ in windows]
    for layer, shape in enumerate(shapes):
        alike = [groups[i] for i, window in enumerate(windows) if window == shape.window]
        min(alike, key=len).append(layer)
    return groups


def _group_depth(counts: list[int]) -> int:
    """The deepest groups, and so the fewest tables, that waste little on unfilled groups."""
    return max(
        depth
        for depth in range(1, max(counts) + 1)
        if sum(-count % depth for count in counts) <= _MOST_PADDING * sum(counts)
    )
