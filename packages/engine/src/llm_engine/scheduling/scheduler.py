"""Hands out each step's token budget, and follows every request from arrival to its end."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llm_engine.scheduling.blocks import BlockTables
from llm_engine.scheduling.plan import Arrival, Plan, PromptSpan, Result
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import Indices, SlotTable
from llm_engine.scheduling.waiting import POLICIES, WaitingQueue
from llm_proto.hashes import root_hash
from llm_proto.request import Limits, Request
from llm_proto.settings import Capacity, EngineSettings
from llm_proto.step import Finish, Logprobs, Step


@dataclass(frozen=True)
class Stats:
    steps: int
    running: int
    waiting: int
    free_blocks: int
    total_blocks: int
    preemptions: int


class Scheduler:
    """There are no phases: decode, prefill and recompute differ only in how far one is behind.

    A sequence is waiting, running or leaving. One that ends or is preempted is leaving until no
    step in flight names it; only then do its slot and blocks go to others.
    """

    def __init__(
        self,
        settings: EngineSettings,
        capacity: Capacity,
        limits: Limits,
        blocks: BlockTables,
        fingerprint: bytes,
    ) -> None:
        self.limits = limits
        self.blocks = blocks
        self.fingerprint = fingerprint
        self.policy = POLICIES[settings.scheduling_policy]
        self.budget = capacity.tokens
        self.chunk = settings.long_prefill_token_threshold or self.budget
        self.table = SlotTable(capacity.sequences, limits.max_model_len)
        self.sequences: dict[int, Sequence] = {}  # those that have not ended, by request id
        self.waiting = WaitingQueue()
        self.running: Indices = np.empty(0, np.int64)  # slots, in order of admission
        self.leaving: list[int] = []
        self._arrivals = itertools.count()
        self._scoring: set[int] = set()  # slots that owe prompt logprobs
        self._scheduled = self._collected = self._preemptions = 0

    @property
    def stats(self) -> Stats:
        pool, running, waiting = self.blocks.pool, len(self.table.sequences), len(self.waiting)
        return Stats(self._collected, running, waiting, pool.free, pool.size, self._preemptions)

    def add(self, request: Request) -> None:
        sequence = self.sequences[request.id] = Sequence(
            request,
            request.prompt,
            self.limits.max_length(request),
            rank=(self.policy(request), next(self._arrivals)),
            hashes=[root_hash(self.fingerprint, cache_salt=request.cache_salt)],
        )
        self.waiting.add(sequence)

    def abort(self, request_id: int) -> None:
        sequence = self.sequences.get(request_id)
        if sequence is not None and sequence.slot is not None:
            self._end(sequence.slot)
            self._release_leaving()
        elif sequence is not None:
            self.waiting.remove(self.sequences.pop(request_id))

    def schedule(self) -> Plan:
        """Plan the next step: first the running sequences, then as many waiting ones as fit."""
        plan, table = Plan(self._scheduled + 1), self.table
        roomy = self._grow_running(plan)
        slots = self.running
        room = np.minimum(table.capacity[slots] - table.computed[slots], self.chunk)
        wanted = np.minimum(table.behind(slots), room)
        counts = np.minimum(wanted, self.budget - (np.cumsum(wanted) - wanted))
        plan.slots, plan.counts = slots[counts > 0], counts[counts > 0]
        plan.samples = self._advance(plan.slots, plan.counts, plan)
        if roomy and self.waiting:
            self._admit_waiting(plan)
        if plan:
            self._scheduled += 1
            plan.logprobs = int(table.logprobs[plan.slots].max())
            plan.prompt_spans = [span for slot in self._scoring for span in self._spans(plan, slot)]
        return plan

    def update(self, plan: Plan, result: Result) -> Step:
        """Take in the result of the oldest step in flight."""
        table = self.table
        for span, part in zip(plan.prompt_spans, result.prompt_logprobs, strict=True):
            table.sequences[span.slot].prompt_logprobs.append(part)
        rows = plan.samples & ~table.ended[plan.slots]
        slots, token_ids = plan.slots[rows], result.token_ids[rows]
        step = Step(
            table.request_ids[slots],
            token_ids,
            table.append(slots, token_ids),
            table.cached_tokens[slots],
            result.logprobs and result.logprobs.take(rows),
        )
        for slot in [slot for slot in self._scoring if slot in slots]:
            self._scoring.remove(slot)
            sequence = table.sequences[slot]
            step.prompt_logprobs[sequence.request.id] = Logprobs.join(sequence.prompt_logprobs)
        for slot in slots[step.finishes == Finish.ERROR].tolist():
            self._distrust(slot)
        for slot in slots[step.finishes != Finish.NONE].tolist():
            self._end(slot)
        self._collected = plan.number
        self._release_leaving()
        return step

    def _grow_running(self, plan: Plan) -> bool:
        """Give a block to each sequence that has filled its last. False if any had to go short."""
        table, slots, roomy = self.table, self.running, True
        full = (table.computed[slots] == table.capacity[slots]) & (table.behind(slots) > 0)
        for sequence in sorted(table.sequences[slot] for slot in slots[full].tolist()):
            while sequence.slot is not None and sequence.slot not in self.leaving:
                if self.blocks.grow(sequence):
                    self._map_new_blocks(sequence.slot, plan)
                    break
                roomy = False
                if self.leaving:  # blocks are on their way back, so it only sits this step out
                    break
                self._preempt()
        return roomy

    def _preempt(self) -> None:
        self._preemptions += 1
        self._stop_running(max(self.running.tolist(), key=self.table.sequences.__getitem__))
        self._release_leaving()

    def _admit_waiting(self, plan: Plan) -> None:
        table, budget = self.table, self.budget - int(plan.counts.sum())
        # A preempted sequence that is still leaving must not lose its place in the queue.
        if not table.ended[self.leaving].all():
            return
        while self.waiting and budget > 0 and table.vacant:
            sequence = self.waiting.first
            if (cached := self.blocks.reserve(sequence)) is None:
                break
            self.waiting.remove(sequence)
            if not sequence.has_output:
                sequence.cached_tokens = cached
            slot = table.occupy(sequence, cached)
            self.running = np.append(self.running, slot)
            if sequence.scores_prompt:
                sequence.prompt_logprobs.clear()
                self._scoring.add(slot)
            plan.arrivals.append(Arrival(slot, sequence.request, sequence.tokens, cached))
            self._map_new_blocks(slot, plan)
            count = min(len(sequence.tokens) - cached, self.chunk, budget)
            samples = self._advance(np.array([slot]), np.array([count]), plan)
            plan.slots, plan.counts = np.append(plan.slots, slot), np.append(plan.counts, count)
            plan.samples = np.append(plan.samples, samples)
            budget -= count

    def _map_new_blocks(self, slot: int, plan: Plan) -> None:
        blocks, size = self.table.sequences[slot].blocks, self.blocks.block_size
        mapped = int(self.table.capacity[slot]) // size
        plan.new_blocks += [(slot, index, *blocks[index]) for index in range(mapped, len(blocks))]
        self.table.capacity[slot] = len(blocks) * size

    def _advance(self, slots: Indices, counts: Indices, plan: Plan) -> NDArray[np.bool_]:
        samples = self.table.advance(slots, counts, plan.number)
        self._publish(slots)
        return samples

    def _publish(self, slots: Indices) -> None:
        """Offer the blocks whose tokens are confirmed and whose computation is planned.

        Steps run in order, and a layer writes all its KV before it reads any. So even a sequence
        in the same step can use them, and `n` copies of a prompt are computed once.
        """
        table = self.table
        full = np.minimum(table.computed[slots], table.known[slots]) // self.blocks.block_size
        due = full > table.published[slots]
        for slot, end in zip(slots[due].tolist(), full[due].tolist(), strict=True):
            begin, table.published[slot] = int(table.published[slot]), end
            self.blocks.publish(table.sequences[slot], table.tokens[slot], begin, end)

    def _distrust(self, slot: int) -> None:
        """Keep the KV of a sequence whose logits were not finite from everyone else, for good."""
        sequence = self.table.sequences[slot]
        self.blocks.unpublish(sequence)
        self.table.published[slot] = len(sequence.blocks)

    def _spans(self, plan: Plan, slot: int) -> list[PromptSpan]:
        """The rows of the plan, if any, that predict tokens of this sequence's prompt."""
        request, end = self.table.sequences[slot].request, self.table.computed[slot]
        return [
            PromptSpan(
                slot,
                int(plan.counts[:i].sum()),
                request.prompt[end - plan.counts[i] + 1 : end + 1],
                request.params.prompt_logprobs or 0,
            )
            for i in np.flatnonzero(plan.slots == slot)
        ]

    def _end(self, slot: int) -> None:
        del self.sequences[self.table.sequences[slot].request.id]
        self.table.ended[slot] = True
        self._stop_running(slot)

    def _stop_running(self, slot: int) -> None:
        if slot not in self.leaving:
            self.running = self.running[self.running != slot]
            self.leaving.append(slot)

    def _release_leaving(self) -> None:
        table = self.table
        for slot in [slot for slot in self.leaving if table.last_step[slot] <= self._collected]:
            sequence = table.sequences[slot]
            self._publish(np.array([slot]))
            self.blocks.release(sequence)
            self.leaving.remove(slot)
            self._scoring.discard(slot)
            table.vacate(slot)
            if not table.ended[slot]:
                self.waiting.add(sequence)
