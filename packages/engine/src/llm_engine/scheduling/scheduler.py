"""Hands out each step's token budget, and follows every request from arrival to its end."""

import itertools
import time
from collections import abc

import numpy as np
from numpy.typing import NDArray

from llm_engine.scheduling.blocks import BlockTables
from llm_engine.scheduling.cost import Work
from llm_engine.scheduling.meter import StepMeter
from llm_engine.scheduling.plan import Arrival, Plan, Result
from llm_engine.scheduling.policy import Allowance, Fcfs, Priority, View
from llm_engine.scheduling.resources import Resource
from llm_engine.scheduling.scoring import Scoring
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slo import Slo
from llm_engine.scheduling.slots import Indices, SlotTable
from llm_engine.scheduling.speculation import Speculation
from llm_engine.scheduling.stats import Stats
from llm_engine.scheduling.steering import Traits
from llm_engine.scheduling.transfers import Transfers
from llm_engine.scheduling.waiting import WaitingQueue
from llm_proto.hashes import request_root
from llm_proto.request import Limits, Request
from llm_proto.settings import Capacity, EngineSettings
from llm_proto.step import Finish, Step

POLICIES: dict[str, type[Fcfs]] = {"fcfs": Fcfs, "priority": Priority, "slo": Slo}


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
        clock: abc.Callable[[], float] = time.monotonic,
        drafter: Traits | None = None,
    ) -> None:
        self.limits = limits
        self.blocks = blocks
        self.fingerprint = fingerprint
        self.budget = capacity.tokens
        self.chunk = settings.long_prefill_token_threshold or self.budget
        self.table = SlotTable(capacity.sequences, limits.max_model_len + limits.embeds)
        self.sequences: dict[int, Sequence] = {}  # those that have not ended, by request id
        self.waiting = WaitingQueue()
        self.running: Indices = np.empty(0, np.int64)  # slots, in order of admission
        self.leaving: list[int] = []
        self.meter = StepMeter(clock)
        self.transfers = Transfers(blocks, self.meter.cost, self.waiting.add)
        self.view = view = View(
            self.table, self.waiting, blocks, self.meter.cost, self.budget, self.chunk
        )
        self.policy = POLICIES[settings.scheduling_policy](view)
        self.speculation = Speculation(drafter or Traits(), view, self._grow)
        self.resources: list[Resource] = [self.transfers, Scoring(self.table), self.speculation]
        self._arrivals = itertools.count()
        self._scheduled = self._collected = self._preemptions = 0

    @property
    def stats(self) -> Stats:
        pool, meter = self.blocks.pool, self.meter
        return Stats(
            self._collected,
            len(self.table.sequences),
            len(self.waiting) + len(self.waiting.aside) + self._held(),
            pool.free,
            pool.size,
            self._preemptions,
            meter.tokens,
            meter.sizes.copy(),
            meter.cost.error,
            self.waiting.chosen is not None,
            self.transfers.loaded,
            self.transfers.saved,
            self.transfers.unsaved,
            self.speculation.drafts,
            self.speculation.draft_tokens,
            self.speculation.accepted_tokens.tolist(),
        )

    def add(
        self, requests: abc.Sequence[Request], arrived: float | None = None, alone: bool = False
    ) -> None:
        """Queue them all, unless the policy raises `Unavailable`."""
        arrived = self.meter.clock() if arrived is None else arrived
        sequences = [
            Sequence(
                request,
                request.tokens,
                self.limits.max_length(request),
                rank=(self.policy.rank(request, arrived), next(self._arrivals)),
                hashes=[request_root(self.fingerprint, request)],
                arrived=arrived,
                stored=request.stored_blocks,
            )
            for request in requests
        ]
        self.policy.check(sequences, self.meter.free_at())
        self.waiting.choose(sequences if alone else ())
        for sequence in sequences:
            self.sequences[sequence.request.id] = sequence
            self.waiting.add(sequence)

    def abort(self, request_id: int) -> None:
        sequence = self.sequences.get(request_id)
        if sequence is not None and sequence.slot is not None:
            self._end(sequence.slot)
            self._release_leaving()
        elif sequence is not None:
            if not any(sequence in resource.held for resource in self.resources):
                self.waiting.remove(sequence)
            for resource in self.resources:
                resource.release(sequence)
            del self.sequences[request_id]

    def isolate(self) -> None:
        """Preempt everything, and run only what is added as `alone` until the queue is told."""
        self.waiting.isolate()
        for slot in self.running.tolist():
            self._stop_running(slot)
        self._release_leaving()

    def schedule(self) -> Plan:
        """Plan the next step: a token for each that is one behind, then the others by rank."""
        plan, table = Plan(self._scheduled + 1), self.table
        slots, preemptions = self.running, self._preemptions
        for resource in self.resources:
            slots = resource.due(slots)
        roomy = self._grow_running(slots, plan)
        if self._preemptions > preemptions:
            slots = slots[np.isin(slots, self.running)]
        wanted = np.minimum(table.behind(slots), table.capacity[slots] - table.computed[slots])
        plan.slots = slots[wanted == 1][: self.budget]
        plan.counts = np.ones_like(plan.slots)
        plan.samples = self._advance(plan.slots, plan.counts, plan)
        plan.work = Work.of(plan.counts, table.computed[plan.slots])
        behind = sorted(table.sequences[slot] for slot in slots[wanted > 1].tolist())
        allowance = self.policy.allowance(plan.work, self.meter.free_at())
        if behind or self.waiting:
            # A preempted sequence that is still leaving must not lose its place in the queue.
            admitting = roomy and bool(table.ended[self.leaving].all())
            self._catch_up(plan, behind, allowance, admitting)
        if plan:
            plan.logprobs = int(table.logprobs[plan.slots].max())
            for resource in self.resources:
                resource.planned(plan)
            self.speculation.extend(plan, allowance)
            self.meter.planned(plan)
            self._scheduled += 1
        return plan

    def update(self, plan: Plan, result: Result) -> Step:
        """Take in the result of the oldest step in flight."""
        self.speculation.settle(plan, result)
        self.meter.collected(plan)
        slots, step = self.table.append(plan, result)
        for slot in slots[step.finishes == Finish.ERROR].tolist():
            self._distrust(slot)
        for resource in self.resources:
            resource.collected(plan, result, step)
        for slot in slots[step.finishes != Finish.NONE].tolist():
            self._end(slot)
        self._collected = plan.number
        self._release_leaving()
        return step

    def _held(self) -> int:
        return sum(len(resource.held) for resource in self.resources)

    def _reclaim(self) -> bool:
        return sum(resource.reclaim() for resource in self.resources) > 0

    def _grow_running(self, slots: Indices, plan: Plan) -> bool:
        """Give a block to each sequence that has filled its last. False if any had to go short."""
        table, roomy = self.table, True
        full = (table.computed[slots] == table.capacity[slots]) & (table.behind(slots) > 0)
        for sequence in sorted(table.sequences[slot] for slot in slots[full].tolist()):
            while sequence.slot is not None and sequence.slot not in self.leaving:
                if self._grow(sequence.slot, plan):
                    break
                roomy = False
                if self.leaving or self._reclaim():  # it only sits this step out
                    break
                self._preempt()
        return roomy

    def _grow(self, slot: int, plan: Plan) -> bool:
        has_grown = self.blocks.grow(self.table.sequences[slot])
        self._map_new_blocks(slot, plan)
        return has_grown

    def _preempt(self) -> None:
        slot = max(self.running.tolist(), key=self.table.sequences.__getitem__)
        self._preemptions += 1
        self.table.sequences[slot].preemptions += 1
        self._stop_running(slot)
        self._release_leaving()

    def _catch_up(
        self, plan: Plan, behind: list[Sequence], allowance: Allowance, admitting: bool
    ) -> None:
        """Share the rest of the step among those that run behind and those that wait."""
        while allowance.tokens > 0:
            if admitting and self.waiting and not (behind and behind[0] < self.waiting.first):
                sequence = self.waiting.first
                has_slot = len(self.table.vacant) > len(self.transfers.held)
                admitting = has_slot and allowance.admits(sequence)
                if admitting and not all(resource.ready(sequence) for resource in self.resources):
                    self.waiting.remove(sequence)
                elif admitting := admitting and self._admit(sequence, plan):
                    self._extend(plan, sequence, allowance)
            elif behind:
                self._extend(plan, behind.pop(0), allowance)
            else:
                break

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        if (cached := self.blocks.reserve(sequence)) is None:
            self._reclaim()
            return False
        self.waiting.remove(sequence)
        if not sequence.has_output:
            sequence.cached_tokens = cached
        if sequence.queued is None:
            sequence.queued = self.meter.free_at() - sequence.arrived
        slot = self.table.occupy(sequence, cached)
        self.table.last_step[slot] = plan.number  # even with no tokens: it may fill its prefix
        self.running = np.append(self.running, slot)
        for resource in self.resources:
            resource.reserve(sequence, slot)
        plan.arrivals.append(Arrival(slot, sequence.request, sequence.tokens, cached))
        self._map_new_blocks(slot, plan)
        return True

    def _extend(self, plan: Plan, sequence: Sequence, allowance: Allowance) -> None:
        slot = np.array([sequence.slot])
        start = int(self.table.computed[slot][0])
        count = min(len(sequence.tokens) - start, self.chunk)
        for resource in self.resources:
            count = resource.limit(sequence, start, count)
        if not count:
            return
        count = allowance.take(sequence, start, count)
        samples = self._advance(slot, np.array([count]), plan)
        plan.slots, plan.counts = np.append(plan.slots, slot), np.append(plan.counts, count)
        plan.samples, plan.work = np.append(plan.samples, samples), plan.work.plus(start, count)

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
            for resource in self.resources:
                resource.published(table.sequences[slot], end, int(table.last_step[slot]))

    def _distrust(self, slot: int) -> None:
        """Keep the KV of a sequence whose logits were not finite from everyone else, for good."""
        sequence = self.table.sequences[slot]
        self.blocks.unpublish(sequence)
        self.table.published[slot] = len(sequence.blocks)

    def _end(self, slot: int) -> None:
        del self.sequences[self.table.sequences[slot].request.id]
        if (known := self.table.known[slot]) < self.table.max_length[slot]:
            self.policy.stopped(int(known - self.table.prompt_length[slot]))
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
            self.blocks.release(sequence.blocks)
            self.leaving.remove(slot)
            for resource in self.resources:
                resource.release(sequence)
            table.vacate(slot)
            if not table.ended[slot]:
                sequence.may_load = True
                self.waiting.add(sequence)
