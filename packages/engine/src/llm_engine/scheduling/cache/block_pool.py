"""The KV blocks: who holds them, and which cached prefix each one stores."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import repeat

BlockKey = tuple[int, bytes]  # a group of layers, and a block's hash
NULL_BLOCK = -1  # in a block table, in place of one that is not needed


class BlockPool:
    """Allocates KV blocks, counts their holders, and finds them by hash for the prefix cache.

    A block is in use, idle (cached, but held by nobody), empty, or not yet touched.

    Memory becomes resident when a block is first written. So the pool hands out untouched blocks
    only while at most `max_idle` are idle; beyond that it evicts the least recently used.
    """

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self.max_idle = max_idle
        self.holders: list[int] = []  # for each block touched so far
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blocks: dict[BlockKey, int] = {}
        self._keys: dict[int, BlockKey] = {}
        self._tenants: dict[int, str] = {}  # of the same blocks
        self._changes: dict[BlockKey, bool] | None = None  # once watched: whether each is now there

    @property
    def free(self) -> int:
        """The number of blocks that `allocate` can still give, idle ones included."""
        return self._untouched + len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif len(self._idle) > self.max_idle or not self._untouched:
            block = self._evict()
        else:
            block = self._touch()
        self.holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Add a holder to a block, which is then safe from eviction."""
        self._idle.pop(block, None)
        self.holders[block] += 1

    def release(self, block: int) -> None:
        """Remove a holder. A published block that has none left stays cached until evicted."""
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if block in self._keys:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def forget(self, tenant: str | None = None) -> None:
        """Make one tenant's blocks unfindable, or everybody's."""
        for block in [b for b, owner in self._tenants.items() if tenant in (None, owner)]:
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)
            self.unpublish(block)

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def find(self, group: int, hashes: Iterable[bytes]) -> Iterator[int]:
        """Yield a group's published block for each hash, or `NULL_BLOCK`. The loop runs in C."""
        return map(self._blocks.get, zip(repeat(group), hashes), repeat(NULL_BLOCK))

    def publish(self, block: int, key: BlockKey, tenant: str = "") -> None:
        """Make a held block findable, unless another has the same content."""
        if self._blocks.setdefault(key, block) == block:
            self._keys[block], self._tenants[block] = key, tenant
            if self._changes is not None:
                self._changes[key] = True

    def unpublish(self, block: int) -> None:
        """Make a block that is not idle unfindable."""
        if block in self._keys:
            del self._blocks[key := self._keys.pop(block)], self._tenants[block]
            if self._changes is not None:
                self._changes[key] = False

    def watch(self) -> dict[BlockKey, bool]:
        """Start to record changes, and return all findable keys. Call `take_changes` often."""
        self._changes = self._changes or {}
        return dict.fromkeys(self._blocks, True)

    def take_changes(self) -> dict[BlockKey, bool]:
        """The keys that were published (True) or unpublished (False) since the last call."""
        if not self._changes:
            return {}
        changes, self._changes = self._changes, {}
        return changes

    @property
    def _untouched(self) -> int:
        return self.size - len(self.holders)

    def _touch(self) -> int:
        self.holders.append(0)
        return len(self.holders) - 1

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self.unpublish(block)
        return block
