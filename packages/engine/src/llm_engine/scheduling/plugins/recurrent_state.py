"""Gives each running sequence a recurrent state, and decides where that is checkpointed.

A checkpoint is far larger than a block of KV, so one is kept only where a later prompt is likely to
part from this one: near the end of the prompt and of the reply, where an earlier prompt parted from
it, and at an interval. Where they lie changes speed only. A place is an `index`: so many blocks.
"""

import bisect
import itertools
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from llm_engine.scheduling.cache.recurrent import Checkpoints, resume_point
from llm_engine.scheduling.cache.seen import SeenPrefixes
from llm_engine.scheduling.output import ModelRunnerOutput, NewCheckpoint, NewState, SchedulerOutput
from llm_engine.scheduling.plugins.base import AdmissionPlugin
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.state import SchedulerState
from llm_proto.step import Step

_LEAST_INTERVAL = 64  # blocks
_WORTH_A_WAIT = 4  # blocks
_FORESEEN = 8  # waiting sequences
_ROLLING = 2  # checkpoints: the newest, and the one before, which is the `resume_point`


@dataclass
class _Track:
    """The states of one running sequence."""

    sequence: Sequence
    live: int
    start: int  # the index that it started from
    decided: int  # the last index at which a checkpoint has been planned or passed over
    shared: int | None = None  # a checkpoint that it holds for others with the same prefix
    wanted: set[int] = field(default_factory=set)  # indices, beside those at the interval
    # By lane: the index and the run of each checkpoint that the device may not have reached.
    pending: dict[int, tuple[int, int]] = field(default_factory=dict)
    # Nobody knows where a reply will end, so each of its blocks has one until newer ones come.
    rolling: list[int] = field(default_factory=list)
    unsaved: list[int] = field(default_factory=list)  # indices that a KV store should get
    waiters: list[tuple[int, Sequence]] = field(default_factory=list)  # each with its index


class RecurrentStateManager(AdmissionPlugin):
    """Allocates live states, and plans and publishes checkpoints.

    A scan would read a checkpoint of the same step before it is written. So a sequence that shares
    a prefix with one that is computing it is held until the step after.
    """

    def __init__(self, state: SchedulerState, checkpoints: Checkpoints, longest_draft: int) -> None:
        self.held: set[Sequence] = state.kv_cache.state_waiters
        self._table, self._waiting, self._kv_cache = state.table, state.waiting, state.kv_cache
        self._pool, self._size = state.kv_cache.pool, state.kv_cache.block_size
        self._checkpoints, self._longest_draft = checkpoints, longest_draft
        # So checkpoints at the interval take no more memory than the KV between them.
        self._interval = max(checkpoints.spec.checkpoint, _LEAST_INTERVAL)
        self._seen = SeenPrefixes()
        self._tracks: dict[int, _Track] = {}  # by slot, as are the next two
        self._prefilling: dict[int, _Track] = {}
        self._saving: dict[int, _Track] = {}
        self._next_look = np.zeros_like(state.table.known)  # the position of a slot's next event
        self._arrivals: list[NewState] = []
        # The runs that steps in flight read or write, by step. A load may write to a free block.
        self._in_flight: deque[tuple[int, int]] = deque()
        self._unwritten: set[int] = set()  # those of them that are being written

    def ready(self, sequence: Sequence) -> bool:
        if not self._prefilling or sequence.scores_prompt:
            return True
        if self._pool.free < self._kv_cache.state_blocks_for(len(self.held) + 1):
            return True  # no state can be kept for it, so it will find no room, and stay queued
        least = self._kv_cache.cached_tokens(sequence) // self._size + _WORTH_A_WAIT
        offers = (
            (self._parting(track, sequence, least), slot)
            for slot, track in self._prefilling.items()
            if track.sequence < sequence
        )
        index, slot = max(offers, default=(0, 0))
        if not index:
            return True
        self._tracks[slot].wanted.add(index)
        self._tracks[slot].waiters.append((index, sequence))
        self.held.add(sequence)
        return False

    def reserve(self, sequence: Sequence, slot: int) -> None:
        cached, pool = int(self._table.computed[slot]), self._pool
        live = pool.allocate_run(self._checkpoints.spec.live)
        start = cached // self._size
        track = self._tracks[slot] = _Track(sequence, live, start, decided=start)
        resumed = [] if sequence.resumed is None else pool.run_of(sequence.resumed)
        self._arrivals.append(NewState(slot, cached, pool.run_of(live), resumed))
        if not self._kv_cache.caching:
            self._next_look[slot] = sequence.max_length + 1
            return
        self._next_look[slot], self._prefilling[slot] = 0, track
        # A KV store's blocks show where the prompts of other workers parted from this one.
        hashes = self._kv_cache.hashes(sequence, 0, len(sequence.tokens) // self._size)
        junction = max(self._seen.add(hashes), sequence.stored)
        track.wanted = set(
            map(resume_point, [junction, len(sequence.request.prompt) // self._size])
        )
        if track.decided > sequence.stored_checkpoint:
            self._save_later(slot, track.decided)

    def planned(self, plan: SchedulerOutput) -> None:
        plan.new_states, self._arrivals = self._arrivals, []
        slots, table = plan.slots, self._table
        for slot in slots[table.computed[slots] >= self._next_look[slots]].tolist():
            track, computed = self._tracks[slot], int(table.computed[slot])
            if (resumed := track.sequence.resumed) is not None:
                self._in_flight.append((plan.number, resumed))
                self._hold_if_shared(track, track.start, resumed)
                track.sequence.resumed = None
            if slot in self._prefilling:  # those in the queue may get their turn too late to ask
                least = track.start + _WORTH_A_WAIT
                queued = itertools.islice(self._waiting, _FORESEEN)
                track.wanted.update(self._parting(track, other, least) for other in queued)
            self._plan_checkpoints(slot, computed // self._size, plan)
            # `computed` may count drafts that will be rejected, but this step takes all known.
            for run in self._publish(slot, min(computed, int(table.known[slot]))):
                self._in_flight.append((plan.number, run))
                self._unwritten.add(run)
            self._wake(track, track.decided)
            if track.decided >= resume_point(len(track.sequence.tokens) // self._size):
                self._prefilling.pop(slot, None)
            self._next_look[slot] = 0 if track.pending else (track.decided + 1) * self._size

    def collected(self, plan: SchedulerOutput, result: ModelRunnerOutput, step: Step) -> None:
        while self._in_flight and self._in_flight[0][0] <= plan.number:
            _, run = self._in_flight.popleft()
            self._unwritten.discard(run)
            self._pool.release(run)
        for slot in list(self._saving):
            self._save(slot)

    def release(self, sequence: Sequence) -> None:
        if (slot := sequence.slot) is None:
            self.held.discard(sequence)
            return
        track, known = self._tracks[slot], int(self._table.known[slot])
        is_finite = self._table.tokens[slot, known - 1] >= 0
        # The state has not taken its last token, nor the drafts that the last step accepted.
        runs = self._publish(slot, known - 1 - self._longest_draft) if is_finite else []
        runs += [track.live, *(run for _, run in track.pending.values())]
        runs += [run for run in (sequence.resumed, track.shared) if run is not None]
        sequence.resumed = None
        for run in runs:
            self._pool.release(run)
        if self._table.ended[slot]:  # otherwise it will resume from the newest
            self._keep_last(slot, resume_point(known // self._size))
        for index in sorted(i for i in (*track.wanted, *track.rolling) if 0 < i <= track.decided):
            self._checkpoints.touch(self._hash(slot, index))
        self._wake(track, known)
        for tracks in (self._tracks, self._prefilling, self._saving):
            tracks.pop(slot, None)

    def _parting(self, track: _Track, other: Sequence, least: int) -> int:
        """The index, from `least` on, of a checkpoint that `track` could still make for `other`.

        0 if there is none.
        """
        ours, theirs, size = track.sequence, other.hashes, self._size
        least, most = (
            max(least, track.decided + 1),
            min(len(ours.tokens), len(other.tokens)) // size,
        )
        if resume_point(most) < least:
            return 0
        self._kv_cache.hashes(other, most, most)  # so that it has them
        if ours.hashes[least] != theirs[least]:
            return 0
        shared = bisect.bisect_left(
            range(1, most + 1), True, key=lambda i: ours.hashes[i] != theirs[i]
        )
        return resume_point(shared) if resume_point(shared) >= least else 0

    def _plan_checkpoints(self, slot: int, end: int, plan: SchedulerOutput) -> None:
        """Give lanes and blocks to the checkpoints up to the index `end`, while they last."""
        track, size = self._tracks[slot], self._size
        sequence, begin, track.decided = track.sequence, track.decided + 1, max(track.decided, end)
        rolling = range(
            max(begin, resume_point(len(sequence.tokens) // size)),
            min(end, resume_point(sequence.max_length // size)) + 1,
        )
        regular = range(-(-begin // self._interval) * self._interval, end + 1, self._interval)
        wanted = sorted(index for index in track.wanted if begin <= index <= end)
        spec, pool = self._checkpoints.spec, self._pool
        lanes = [lane for lane in range(spec.lanes) if lane not in track.pending]
        # Every running sequence keeps the next block that it will need for itself.
        needed = spec.checkpoint + len(self._tracks) * self._kv_cache.groups
        # The shortest prefix goes first, since the most prompts share it.
        for index in dict.fromkeys([*wanted[:1], *wanted[::-1], *rolling, *regular[::-1]]):
            if not lanes or pool.free < needed:
                break
            is_hashed = index < len(sequence.hashes)
            if not (is_hashed and self._checkpoints.find(sequence.hashes[index]) is not None):
                lane, run = lanes.pop(), pool.allocate_run(spec.checkpoint)
                track.pending[lane] = index, run
                plan.new_checkpoints += [NewCheckpoint(slot, lane, index * size, pool.run_of(run))]

    def _publish(self, slot: int, position: int) -> list[int]:
        """Publish the pending checkpoints up to that position. Returns their runs, still held."""
        track, runs = self._tracks[slot], []
        for lane, (index, run) in sorted(track.pending.items(), key=lambda item: item[1]):
            if index * self._size > position:
                break
            del track.pending[lane]
            runs.append(run)
            digest, tenant = self._hash(slot, index), track.sequence.request.tenant
            if not self._checkpoints.publish(run, digest, tenant):
                continue
            if index in track.wanted:
                self._hold_if_shared(track, index, run)
            if index in track.wanted or index % self._interval == 0:
                self._save_later(slot, index)
            else:
                track.rolling.append(index)
        self._drop_rolling(slot, keep=track.rolling[-_ROLLING:])
        return runs

    def _hold_if_shared(self, track: _Track, index: int, run: int) -> None:
        """Hold a sequence's first checkpoint that another prompt shares, for as long as it runs.

        In a full pool, every sequence's own checkpoints would soon evict a system prompt's.
        """
        ours, waiters = track.sequence, (sequence for _, sequence in track.waiters)
        queued = itertools.islice(self._waiting, _FORESEEN)
        if track.shared is None and any(
            other.request.prompt is not ours.request.prompt
            and index < len(other.hashes)
            and other.hashes[index] == ours.hashes[index]
            for other in itertools.chain(waiters, queued, self._table.sequences.values())
        ):
            (track.shared,) = self._kv_cache.share([run])

    def _keep_last(self, slot: int, end: int) -> None:
        """Keep only the last rolling checkpoint up to the index `end`, and save it."""
        track = self._tracks[slot]
        self._drop_rolling(slot, keep=[index for index in track.rolling if index <= end][-1:])
        track.unsaved += track.rolling
        self._save(slot)

    def _drop_rolling(self, slot: int, keep: list[int]) -> None:
        track = self._tracks[slot]
        self._checkpoints.discard(self._hash(slot, i) for i in track.rolling if i not in keep)
        track.rolling = keep

    def _save_later(self, slot: int, index: int) -> None:
        if self._kv_cache.transfers is not None:
            self._saving[slot] = self._tracks[slot]
            self._tracks[slot].unsaved.append(index)

    def _save(self, slot: int) -> None:
        """Offer a KV store the checkpoints that a later token has shown to be finite.

        Their bytes cannot show that, since a state has gaps that may hold anything.
        """
        track, known = self._tracks[slot], int(self._table.known[slot])
        if (transfers := self._kv_cache.transfers) is None or known == len(track.sequence.tokens):
            return
        unsaved, track.unsaved = sorted(track.unsaved), []
        for index in unsaved:
            run = self._checkpoints.find(self._hash(slot, index))
            if run in self._unwritten or known <= index * self._size:
                track.unsaved.append(index)
            elif run is not None:
                transfers.save_checkpoint(track.sequence, index, run)
        if not track.unsaved:
            self._saving.pop(slot, None)

    def _wake(self, track: _Track, end: int) -> None:
        """Queue the sequences again that wait for a checkpoint up to the index `end`."""
        for index, sequence in track.waiters:
            if index <= end and sequence in self.held:
                self.held.remove(sequence)
                self._waiting.add(sequence)
        track.waiters = [waiter for waiter in track.waiters if waiter[0] > end]

    def _hash(self, slot: int, index: int) -> bytes:
        sequence, tokens = self._table.sequences[slot], self._table.tokens[slot]
        return self._kv_cache.hashes(sequence, index - 1, index, tokens)[0]
