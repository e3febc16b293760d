"""How far a draft model's KV is behind the target's, which it shares block tables with."""

import numpy as np

from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.slots import Indices
from llm_engine.scheduling.state import SchedulerState

# Catching up on more tokens than this, for each that is left to generate, would not pay.
_WORTH = 16
_AHEAD = 4


class DraftKVLag:
    """Tracks each sequence's lag: the tokens that the draft model has not yet read.

    The draft model runs only for those that are to get drafts, so a busy engine pays nothing.

    A lag is counted from `computed`, and so is exact even while drafts are in flight.
    """

    def __init__(self, state: SchedulerState) -> None:
        self._table, self._block_size = state.table, state.kv_cache.block_size
        # A group that frees blocks has none of the draft model's caches.
        self._groups = [m.group for m in state.kv_cache.managers if not m.frees_behind]
        self._lags = np.zeros(len(state.table.known), np.int64)
        self._marked = np.zeros_like(self._lags)  # leading blocks
        self._shared = np.zeros_like(self._lags)  # leading blocks, from the prefix cache
        self._contents: dict[int, bytes] = {}  # the hash of what the draft model wrote, by block

    def reserve(self, slot: int) -> None:
        self._lags[slot] = cached = self._table.computed[slot]
        self._marked[slot], self._shared[slot] = 0, cached // self._block_size

    def catch_up(
        self, plan: SchedulerOutput, wanted: Indices, budget: int
    ) -> tuple[Indices, Indices]:
        """The sequences' lags, and the tokens to feed each. One more than its lag lets it draft."""
        table, slots = self._table, plan.slots
        for slot in slots[(wanted > 0) & (self._lags[slots] > self._block_size)].tolist():
            self._skip_written(slot)
        lags, left = self._lags[slots], table.max_length[slots] - table.length[slots]
        # Few requests reach their limit, so only one that has gone on for long is expected to.
        left = np.minimum(left, _AHEAD * (table.length[slots] - table.prompt_length[slots]))
        needs = np.where((wanted > 0) & (lags <= _WORTH * left), lags + 1, 0)
        order, feeds = needs.argsort(kind="stable"), np.zeros_like(needs)
        feeds[order] = np.diff(np.minimum(needs[order].cumsum(), budget), prepend=0)
        return lags, feeds

    def planned(self, plan: SchedulerOutput) -> None:
        for _, slot, index, block in plan.new_blocks:
            if index >= self._shared[slot]:
                self._contents.pop(block, None)
        self._lags[plan.slots] += plan.counts
        if (drafts := plan.drafts) is not None and drafts.feeds is not None:
            self._lags[plan.slots] -= drafts.feeds
            slots = plan.slots[drafts.most > 0]
            self._lags[slots] = 1  # its last draft may be accepted, and it has not seen that
            for slot in slots[self._table.published[slots] > self._marked[slots]].tolist():
                self._mark(slot)

    def _skip_written(self, slot: int) -> None:
        """Shorten a lag by the shared blocks in which another sequence left the drafter's KV."""
        sequence, position = self._table.sequences[slot], int(self._table.computed[slot]) - 1
        index = (position - self._lags[slot]) // self._block_size
        tables = (sequence.blocks[group][index:] for group in self._groups)
        for digest, *blocks in zip(sequence.hashes[index + 1 :], *tables, strict=False):
            # The groups' blocks of one prefix may come from different sequences.
            if any(self._contents.get(block) != digest for block in blocks):
                break
            index += 1
        self._lags[slot] = np.clip(position - index * self._block_size, 0, self._lags[slot])

    def _mark(self, slot: int) -> None:
        """Record that the draft model's KV is in the sequence's published blocks."""
        sequence, begin = self._table.sequences[slot], self._marked[slot]
        self._marked[slot] = end = self._table.published[slot]
        for table in (sequence.blocks[group] for group in self._groups):
            self._contents.update(zip(table[begin:end], sequence.hashes[begin + 1 :], strict=False))
