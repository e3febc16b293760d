"""Sequences' block tables, and the prefix cache that they share."""

from llm_engine.scheduling.pool import BlockPool
from llm_engine.scheduling.sequence import Sequence
from llm_proto.hashes import block_hash
from llm_proto.request import Tokens


class BlockTables:
    """Gives each sequence one block per layer group for every `block_size` of its tokens."""

    def __init__(self, pool: BlockPool, groups: int, block_size: int, caching: bool) -> None:
        self.pool = pool
        self.groups = groups
        self.block_size = block_size
        self.caching = caching

    def reserve(self, sequence: Sequence) -> int | None:
        """Get blocks for all of a waiting sequence's tokens, or none.

        Returns how many of the tokens are cached, or None if there is no room.
        """
        cached = self._find_prefix(sequence)
        shared = [block for blocks in cached for block in blocks]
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
                self.publish_as(self._hash(sequence, tokens, index), sequence.blocks[index])

    def publish_as(self, digest: bytes, blocks: list[int]) -> None:
        for group, block in enumerate(blocks):
            self.pool.publish(block, (group, digest))

    def hashes(self, sequence: Sequence, begin: int, end: int) -> list[bytes]:
        """Of blocks that were published, or are among the tokens that it came with."""
        return [self._hash(sequence, sequence.tokens, index) for index in range(begin, end)]

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self.pool.share(block)
        return blocks

    def unpublish(self, sequence: Sequence) -> None:
        for blocks in sequence.blocks:
            for block in blocks:
                self.pool.unpublish(block)

    def release(self, table: list[list[int]]) -> None:
        # Free the tail first, so that the shared head of a prompt is evicted last.
        while table:
            for block in table.pop():
                self.pool.release(block)

    def _allocate(self) -> list[int]:
        return [self.pool.allocate() for _ in range(self.groups)]

    def _find_prefix(self, sequence: Sequence) -> list[list[int]]:
        found: list[list[int]] = []
        if not self.caching or sequence.scores_prompt:
            return found
        # The last token is always computed, since its logits give the next one.
        for index in range((len(sequence.tokens) - 1) // self.block_size):
            digest = self._hash(sequence, sequence.tokens, index)
            hits = [self.pool.find((group, digest)) for group in range(self.groups)]
            if None in hits:
                break
            found.append([block for block in hits if block is not None])
        return found

    def _hash(self, sequence: Sequence, tokens: Tokens, index: int) -> bytes:
        hashes = sequence.hashes
        while len(hashes) <= index + 1:
            start = (len(hashes) - 1) * self.block_size
            hashes.append(block_hash(hashes[-1], tokens[start : start + self.block_size]))
        return hashes[index + 1]
