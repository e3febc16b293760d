"""Sequences' block tables, and the prefix cache that they share."""

from collections import abc

from llm_engine.scheduling.cache.block_pool import BlockPool
from llm_engine.scheduling.sequence import Sequence
from llm_proto.hashes import block_hashes
from llm_proto.request import Tokens

NULL_BLOCK = -1  # in place of a block that is behind its group's window


class KVCacheManager:
    """Gives each sequence one block per layer group for every `block_size` of its tokens."""

    def __init__(
        self,
        pool: BlockPool,
        groups: int,
        block_size: int,
        caching: bool,
        windows: abc.Sequence[int | None] = (),
    ) -> None:
        """A group that has a window needs no blocks behind it."""
        self.windows = windows or [None] * groups
        self.pool = pool
        self.groups = groups
        self.block_size = block_size
        self.caching = caching

    def reserve(self, sequence: Sequence) -> int | None:
        """Get blocks for all of a waiting sequence's tokens, or none.

        Returns how many of the tokens are cached, or None if there is no room.
        """
        cached = self._find_prefix(sequence)
        shared = [block for blocks in cached for block in blocks if block != NULL_BLOCK]
        missing = -(-len(sequence.tokens) // self.block_size) - len(cached)
        if missing * self.groups + self.pool.count_idle(shared) > self.pool.free:
            return None
        for block in shared:
            self.pool.share(block)
        sequence.blocks = cached + [self._allocate() for _ in range(missing)]
        return len(cached) * self.block_size

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._find_prefix(sequence)) * self.block_size

    def grow(self, sequence: Sequence) -> bool:
        if self.pool.free < self.groups:
            return False
        sequence.blocks.append(self._allocate())
        return True

    def publish(self, sequence: Sequence, tokens: Tokens, begin: int, end: int) -> None:
        """Offer the full blocks from index `begin` to `end` to other sequences."""
        if self.caching:
            for index in range(begin, end):
                digest = self._hash(sequence, tokens, index)
                self.publish_as(digest, sequence.blocks[index], sequence.request.tenant)

    def publish_as(self, digest: bytes, blocks: list[int], tenant: str = "") -> None:
        for group, block in enumerate(blocks):
            if block != NULL_BLOCK:
                self.pool.publish(block, (group, digest), tenant)

    def hashes(self, sequence: Sequence, begin: int, end: int) -> list[bytes]:
        """Of blocks that were published, or are among the tokens that it came with."""
        return [self._hash(sequence, sequence.tokens, index) for index in range(begin, end)]

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self.pool.share(block)
        return blocks

    def unpublish(self, sequence: Sequence) -> None:
        if any(NULL_BLOCK in blocks for blocks in sequence.blocks):  # those can no longer be named
            self.pool.forget(sequence.request.tenant)
        for blocks in sequence.blocks:
            for block in blocks:
                self.pool.unpublish(block)

    def release(self, table: list[list[int]]) -> None:
        # Free the tail first, so that the shared head of a prompt is evicted last.
        while table:
            for block in table.pop():
                if block != NULL_BLOCK:
                    self.pool.release(block)

    def let_go(self, sequence: Sequence, group: int, begin: int, end: int) -> None:
        """Of one group's blocks from index `begin` to `end`. They stay in the prefix cache."""
        for index, blocks in enumerate(sequence.blocks[begin:end], begin):
            if blocks[group] != NULL_BLOCK:
                self.pool.release(blocks[group])
                # A new list, since a transfer may hold the old one.
                sequence.blocks[index] = [*blocks[:group], NULL_BLOCK, *blocks[group + 1 :]]

    def _allocate(self) -> list[int]:
        return [self.pool.allocate() for _ in range(self.groups)]

    def _find_prefix(self, sequence: Sequence) -> list[list[int]]:
        found: list[list[int]] = []
        if not self.caching or sequence.scores_prompt:
            return found
        size, longest = self.block_size, 0
        until = 0  # a prefix must reach this position, for its windows to have all their blocks
        # The last token is always computed, since its logits give the next one.
        for index in range((len(sequence.tokens) - 1) // size):
            digest = self._hash(sequence, sequence.tokens, index)
            found.append(
                [self.pool.find((group, digest), NULL_BLOCK) for group in range(self.groups)]
            )
            if NULL_BLOCK in found[-1]:
                missing = [
                    w
                    for w, block in zip(self.windows, found[-1], strict=True)
                    if block == NULL_BLOCK
                ]
                if None in missing:
                    break
                until = max(until, (index + 1) * size + max(filter(None, missing)) - 1)
            if (index + 1) * size >= until:
                longest = index + 1
        for group, window in enumerate(self.windows):
            for blocks in found[: max(longest * size - window + 1, 0) // size] if window else ():
                blocks[group] = NULL_BLOCK
        return found[:longest]

    def _hash(self, sequence: Sequence, tokens: Tokens, index: int) -> bytes:
        hashes, size = sequence.hashes, self.block_size
        if (start := (len(hashes) - 1) * size) <= index * size:
            new = tokens[start : (index + 1) * size]
            hashes += block_hashes(hashes[-1], new, size, sequence.request.images, start)
        return hashes[index + 1]
