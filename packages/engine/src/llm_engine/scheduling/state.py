"""The state that the scheduler shares with its policy and its plugins."""

from collections import abc
from dataclasses import dataclass

from llm_engine.scheduling.cache.manager import KVCacheManager
from llm_engine.scheduling.cost import StepCostModel
from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.slots import SlotTable
from llm_engine.scheduling.waiting import WaitingQueue


@dataclass(frozen=True)
class SchedulerState:
    """The running and waiting sequences, their blocks, and a step's limits. A policy only reads."""

    table: SlotTable
    waiting: WaitingQueue
    kv_cache: KVCacheManager
    cost: StepCostModel
    budget: int  # the most tokens in a step
    chunk: int  # the most tokens of one sequence in a step
    is_paced: bool  # whether a step may be cut short of that, since nobody chose the budget
    stages: int  # of the pipeline

    def starts(self, sequences: abc.Sequence[Sequence]) -> dict[Sequence, int]:
        """The position at which each prompt's computation would begin. Copies compute it once."""
        cache = self.kv_cache
        own = {id(sequence.tokens): sequence for sequence in reversed(sequences)}.values()
        return {s: max(cache.cached_tokens(s), cache.loadable(s) * cache.block_size) for s in own}

    def grow(self, slot: int, plan: SchedulerOutput) -> bool:
        """Give a running sequence room for one more block of tokens, if the pool has that."""
        capacity = int(self.table.capacity[slot]) + self.kv_cache.block_size
        if (new := self.kv_cache.grow(self.table.sequences[slot], slot, capacity)) is None:
            return False
        plan.new_blocks += new
        self.table.capacity[slot] = capacity
        return True
