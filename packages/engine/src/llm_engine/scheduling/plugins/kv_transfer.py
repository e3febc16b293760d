"""Decides which blocks are loaded from elsewhere or saved there, and holds them meanwhile."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from llm_engine.scheduling.cache.block_pool import NULL_BLOCK
from llm_engine.scheduling.cost import StepWork
from llm_engine.scheduling.output import ModelRunnerOutput, SchedulerOutput
from llm_engine.scheduling.plugins.base import AdmissionPlugin
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.state import SchedulerState
from llm_engine.scheduling.stats import SchedulerStats
from llm_proto.step import Step

_MOST_SAVING = 0.5  # of the pool


class BlockSpan(NamedTuple):
    """A run of full blocks to load or save: each one's hash, and its block in each group."""

    hashes: list[bytes]
    blocks: list[list[int]]


class KVConnector(Protocol):
    """Moves KV beside the step loop. No method waits or raises.

    `done` is called once, on the engine's thread, in bounded time, and when nothing will touch the
    blocks again. It is told how many were moved; of a load, those are the first.
    """

    def is_faster(self, blocks: int, seconds: float) -> bool:
        """Whether loading so many blocks should take less than `seconds`."""

    def load(
        self, span: BlockSpan, seconds: float, trace: str, done: Callable[[int], None]
    ) -> None:
        """Start to read the span's blocks. The load gives up after about `seconds`."""

    def save(self, span: BlockSpan, done: Callable[[int], None]) -> None:
        """Start to write the span's blocks."""

    def hurry(self) -> None:
        """End the saves soon, done or not, since the pool is short of blocks."""


class KVTransferManager(AdmissionPlugin):
    """Loads prompts' blocks through a `KVConnector`, and saves the blocks that are computed.

    A load goes into the prefix cache. Its sequence then queues again, and holds nothing. So loads
    cannot deadlock, and what fails to load is simply computed.
    """

    def __init__(self, state: SchedulerState, connector: KVConnector) -> None:
        self._connector = connector
        self.held: set[Sequence] = set()  # the sequences that wait for a load
        self.loaded = self.saved = self.unsaved = 0  # tokens
        self._kv_cache, self._cost, self._waiting = state.kv_cache, state.cost, state.waiting
        self._loads: dict[bytes, list[Sequence]] = {}  # who waits for each, by its first hash
        self._planned: list[tuple[int, BlockSpan]] = []  # saves, by the step that computes them
        self._saving: set[bytes] = set()
        self._collected = 0

    @property
    def promised_slots(self) -> int:
        return len(self.held)

    @property
    def is_busy(self) -> bool:
        return bool(self._loads or self._saving)

    def hurry(self) -> None:
        if self._saving:
            self._connector.hurry()

    def ready(self, sequence: Sequence) -> bool:
        return not self._holds(sequence)

    def release(self, sequence: Sequence) -> None:
        self.held.discard(sequence)
        sequence.may_load = True

    def report(self, stats: SchedulerStats) -> None:
        stats.loaded_tokens, stats.saved_tokens = self.loaded, self.saved
        stats.unsaved_tokens = self.unsaved

    def _holds(self, sequence: Sequence) -> bool:
        """Whether `sequence` must first wait for a load. Starts one, unless it is under way."""
        if not sequence.may_load:
            return False
        size = self._kv_cache.block_size
        begin, end = self._kv_cache.cached_tokens(sequence) // size, sequence.loadable(size)
        if begin >= end:
            return False
        if (first := sequence.hashes[begin + 1]) not in self._loads:
            after = self._cost.predict(StepWork().plus(end * size, 1))
            seconds = (
                self._cost.predict(StepWork().plus(begin * size, (end - begin) * size + 1)) - after
            )
            if after and not self._connector.is_faster(end - begin, seconds):
                sequence.may_load = False
                return False
            if self._kv_cache.reserve(sequence) is None:
                return False
            tables, sequence.blocks = sequence.blocks, []
            rows = [[table[index] for table in tables] for index in range(begin, end)]
            span = BlockSpan(self._kv_cache.hashes(sequence, begin, end), rows)
            self._loads[first], sequence.may_load = [], False
            loaded = partial(self._loaded, span, tables, begin, sequence.request.tenant)
            self._connector.load(span, seconds, sequence.request.trace, loaded)
        self._loads[first].append(sequence)
        self.held.add(sequence)
        return True

    def published(self, sequence: Sequence, end: int, step: int) -> None:
        """Hold a sequence's new final blocks, to save them once `step` is collected."""
        if end <= (begin := sequence.stored):
            return
        sequence.stored, pool, span = end, self._kv_cache.pool, BlockSpan([], [])
        room = _MOST_SAVING * pool.size / self._kv_cache.groups - len(self._saving)
        for index, digest in enumerate(self._kv_cache.hashes(sequence, begin, end), begin):
            blocks = [table[index] for table in sequence.blocks]
            if len(span.hashes) >= room or NULL_BLOCK in blocks:
                self.unsaved += self._kv_cache.block_size
            elif digest not in self._saving:
                self._saving.add(digest)
                span.hashes.append(digest)
                span.blocks.append(self._kv_cache.share(blocks))
        self._planned.append((step, span))
        if step <= self._collected:  # no later step may ever come
            self._save_up_to(self._collected)

    def collected(self, plan: SchedulerOutput, result: ModelRunnerOutput, step: Step) -> None:
        self._save_up_to(plan.number)

    def _save_up_to(self, step: int) -> None:
        self._collected = step
        if not self._planned:
            return
        due = [span for number, span in self._planned if number <= step]
        self._planned = [(number, span) for number, span in self._planned if number > step]
        whole = BlockSpan(
            [h for span in due for h in span.hashes], [b for s in due for b in s.blocks]
        )
        if whole.hashes:
            self._connector.save(whole, partial(self._saved, whole))

    def _loaded(
        self, span: BlockSpan, reserved: list[list[int]], begin: int, tenant: str, count: int
    ) -> None:
        self.loaded += count * self._kv_cache.block_size
        self._kv_cache.publish_as(reserved, span.hashes[:count], begin, tenant)
        self._kv_cache.release(reserved)
        for sequence in self._loads.pop(span.hashes[0]):
            if count < len(span.hashes):  # it will compute the rest, and save it again
                sequence.may_load = False
                sequence.stored = begin + count
            if sequence in self.held:
                self.held.remove(sequence)
                self._waiting.add(sequence)

    def _saved(self, span: BlockSpan, count: int) -> None:
        self.saved += count * self._kv_cache.block_size
        self.unsaved += (len(span.hashes) - count) * self._kv_cache.block_size
        self._saving.difference_update(span.hashes)
        self._kv_cache.release(list(zip(*span.blocks, strict=True)))
