"""The store itself: blocks in tiers, and the leases under which they are read and written."""

import queue
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import structlog

from llm_kvstore.memory import MemoryTier, StoredBlock
from llm_kvstore.protocol import LEASE_BYTES, Deadline, digest
from llm_kvstore.tier import Tier

log = structlog.get_logger()

_WARN_SECONDS = 60.0
_RENEW_SECONDS = 600.0  # so that a tier keeps a block that is only ever read from memory


@dataclass(frozen=True)
class Lease:
    """The right to read or write some blocks once, before a deadline."""

    id: bytes
    blocks: list[StoredBlock]  # pinned
    is_put: bool
    deadline: Deadline


class Store:
    """Holds blocks in memory and the tiers behind it, for any thread.

    A new block goes to every tier, in the background.
    """

    def __init__(self, memory: MemoryTier, tiers: Sequence[Tier], lease_seconds: float) -> None:
        self.memory = memory
        self.counts = Counter[tuple[str, str]]()  # by event and tier
        self.leases: dict[bytes, Lease] = {}  # those not yet used
        self._tiers = tiers
        self._lease_seconds = lease_seconds
        self._warned: dict[str, float] = {}
        self._lock = threading.Lock()
        # `_write_back` bounds them.
        self._backlogs = {tier: queue.Queue[StoredBlock]() for tier in tiers}
        for tier in tiers:
            threading.Thread(target=self._write, args=[tier], daemon=True).start()

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key is there. Unlike `lookup`, this does not count as a use."""
        found = [key in self.memory for key in keys]
        for tier in self._tiers:
            if missing := [i for i, is_there in enumerate(found) if not is_there]:
                with self._trying(tier):
                    for i, is_there in zip(
                        missing, tier.has([keys[i] for i in missing]), strict=True
                    ):
                        found[i] = is_there
        return found

    def lookup(self, keys: Sequence[bytes]) -> int:
        count = [*self.has(keys), False].index(False)
        backwards = keys[:count][::-1]  # a tail is of no use without its head, so it goes first
        self.memory.touch(backwards)
        for tier in self._tiers:
            tier.touch(backwards)
        for block in self.memory.due(keys[:count], time.monotonic()):
            self._write_back(block)
        self._count("queried", "", len(keys))
        self._count("found", "", count)
        return count

    def get(self, keys: Sequence[bytes], size: int) -> Lease:
        blocks = []
        for key in keys:
            if block := self.memory.pin(key):
                self._count("read", "memory")
            elif (block := self._promote(key, size)) is None:
                break
            if len(block.data) != size:
                self.memory.release([block])
                break
            blocks.append(block)
        return self._lease(blocks, is_put=False)

    def put(self, keys: Sequence[bytes], digests: Sequence[bytes], size: int) -> Lease:
        blocks = []
        for key, expected in zip(keys, digests, strict=True):
            if (block := self.memory.allocate(key, size)) is None:
                break
            block.digest = expected
            blocks.append(block)
        self._count("dropped", "memory", len(keys) - len(blocks))
        return self._lease(blocks, is_put=True)

    @contextmanager
    def using(self, lease_id: bytes) -> Iterator[Lease | None]:
        """Use up a lease, or give None for a stale one.

        What a put has written counts only if the `with` ends with no error.
        """
        self.expire()
        lease = self.leases.pop(lease_id, None)
        try:
            yield lease
            for block in lease.blocks if lease and lease.is_put else ():
                if block.key not in self.memory and self._is_whole(block, "memory"):
                    self.memory.commit(block)
                    self._count("written", "memory")
                    self._write_back(block)
            self.memory.touch([block.key for block in reversed(lease.blocks if lease else [])])
        finally:
            self.memory.release(lease.blocks if lease else ())

    def expire(self) -> None:
        """Free the leases whose deadline has passed. Call it now and then."""
        for lease in list(self.leases.values()):
            is_over = lease.deadline.at <= time.monotonic()
            if is_over and self.leases.pop(lease.id, None) is not None:
                self.memory.release(lease.blocks)
                self._count("expired", "memory", len(lease.blocks))

    def flush(self) -> None:
        for backlog in self._backlogs.values():
            backlog.join()

    def _lease(self, blocks: list[StoredBlock], is_put: bool) -> Lease:
        lease_id = secrets.token_bytes(LEASE_BYTES)
        lease = Lease(lease_id, blocks, is_put, Deadline(self._lease_seconds))
        if blocks:
            self.leases[lease_id] = lease
        return lease

    def _promote(self, key: bytes, size: int) -> StoredBlock | None:
        if not self._tiers or (block := self.memory.allocate(key, size)) is None:
            return None
        for tier in self._tiers:
            with self._trying(tier):
                if tier.read(block):
                    if self._is_whole(block, tier.name):
                        self.memory.commit(block)
                        self._count("read", tier.name)
                        return block
                    tier.drop(key)
        self.memory.release([block])
        return None

    def _is_whole(self, block: StoredBlock, place: str) -> bool:
        is_whole = digest(block.key, block.data) == block.digest
        self._count("damaged", place, not is_whole)
        return is_whole

    def _write_back(self, block: StoredBlock) -> None:
        """Queue a block for every tier. A slow one may pin only its share of half the memory."""
        most = self.memory.capacity / 2 / len(block.data) / max(len(self._tiers), 1)
        block.due = time.monotonic() + _RENEW_SECONDS
        for tier, backlog in self._backlogs.items():
            if backlog.qsize() < most and (pinned := self.memory.pin(block.key)):
                backlog.put(pinned)
            else:
                block.due = 0
                self._count("dropped", tier.name)

    def _write(self, tier: Tier) -> None:
        while True:
            block = self._backlogs[tier].get()
            is_there = False
            with self._trying(tier):
                if not tier.has([block.key])[0]:
                    tier.write(block)
                    self._count("written", tier.name)
                is_there = True
            block.due *= is_there
            self.memory.release([block])
            self._backlogs[tier].task_done()

    @contextmanager
    def _trying(self, tier: Tier) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._count("failed", tier.name)
            if time.monotonic() >= self._warned.get(tier.name, 0):
                self._warned[tier.name] = time.monotonic() + _WARN_SECONDS
                log.warning("a tier has failed", tier=tier.name, cause=str(error))

    def _count(self, event: str, tier: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[event, tier] += amount
