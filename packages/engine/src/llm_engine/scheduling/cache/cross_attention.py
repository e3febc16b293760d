"""Cross-attention's keys and values in the block pool: one run of blocks for each input."""

from collections import abc
from dataclasses import dataclass

from llm_engine.scheduling.cache.block_pool import NULL_BLOCK, BlockPool
from llm_engine.scheduling.cache.specs import CacheSpec
from llm_engine.scheduling.output import NewBlock
from llm_engine.scheduling.sequence import Sequence

ENCODED = -2  # in a `BlockKey`, in place of a group of layers


@dataclass(frozen=True)
class CrossAttentionRuns:
    """The cache of encoded inputs. An encoder sees all of its input, so a hit is all or nothing.

    An input's blocks in all groups are one run of the pool's. It lies under the root hash of the
    requests that have that input, and so only one tenant, salt and adapter find it.
    """

    pool: BlockPool
    specs: abc.Sequence[CacheSpec]  # of the groups of cross-attention
    first_group: int  # the number of the first of those
    block_size: int
    caching: bool  # whether a run is kept once no sequence holds it

    def blocks_for(self, sequence: Sequence) -> int:
        assert sequence.request.encoder_input is not None
        tokens = sequence.request.encoder_input.tokens
        return sum(spec.blocks_for(tokens, self.block_size) for spec in self.specs)

    def find(self, sequence: Sequence) -> int | None:
        (run,) = self.pool.find(ENCODED, sequence.hashes[:1])
        return None if run == NULL_BLOCK else run

    def claim(self, sequence: Sequence) -> int:
        """How many of the pool's free blocks a sequence's run would take.

        One that is cached becomes the last to be evicted.
        """
        if (run := self.find(sequence)) is not None:
            self.pool.share(run)
            self.pool.release(run)
            if self.pool.holders[run]:
                return 0
        return self.blocks_for(sequence)

    def hold(self, sequence: Sequence) -> bool:
        """Give a sequence its input's run. Returns whether that is new, and must be written."""
        if (run := self.find(sequence)) is not None:
            self.pool.share(run)
            sequence.encoded = run
            return False
        sequence.encoded = self.pool.allocate_run(self.blocks_for(sequence))
        self.pool.publish(sequence.encoded, (ENCODED, sequence.hashes[0]), sequence.request.tenant)
        return True

    def tables(self, run: int, slot: int) -> list[NewBlock]:
        """The entries of a slot's block tables that name a run."""
        blocks = self.pool.run_of(run)
        each = len(blocks) // len(self.specs)
        return [(self.first_group + i // each, slot, i % each, b) for i, b in enumerate(blocks)]

    def discard(self, hashes: abc.Sequence[bytes], keeps_input: bool) -> None:
        """Empty the idle blocks that a sequence with these hashes has left, and its input's run."""
        found = [] if keeps_input else [*self.pool.find(ENCODED, hashes[:1])]
        for group in range(self.first_group):
            found += self.pool.find(group, hashes[1:])
        for block in found:
            if block != NULL_BLOCK and not self.pool.holders[block]:
                self.pool.unpublish(block)

    def release(self, sequence: Sequence) -> None:
        if (run := sequence.encoded) is not None:
            if not self.caching and self.pool.holders[run] == 1:
                self.pool.unpublish(run)
            self.pool.release(run)
            sequence.encoded = None
