"""Gives running sequences' LoRA adapters their places on the device, and has the others wait."""

from collections import Counter, OrderedDict

from llm_engine.scheduling.output import SchedulerOutput
from llm_engine.scheduling.plugins.base import AdmissionPlugin
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.state import SchedulerState
from llm_proto.adapters import Adapter


class LoRASlotManager(AdmissionPlugin):
    """Assigns adapters to the device's `--max-loras` places, and holds sequences that find none.

    An adapter stays until its place is needed; the least recently used goes first.
    """

    def __init__(self, state: SchedulerState, places: int) -> None:
        self.held: set[Sequence] = set()
        self.loads = 0
        self._waiting, self._size = state.waiting, places
        self._places: OrderedDict[str, int] = OrderedDict()  # by digest
        self._users = Counter[str]()  # running sequences, for each adapter in use
        self._new: list[tuple[int, Adapter]] = []
        self._arrivals: dict[int, int] = {}

    def ready(self, sequence: Sequence) -> bool:
        if (adapter := sequence.request.adapter) is None:
            return True
        has_place = adapter.digest in self._users or len(self._users) < self._size
        # Or newcomers could keep every place busy for ever.
        if has_place and not (self.held and min(self.held) < sequence):
            return True
        self.held.add(sequence)
        return False

    def reserve(self, sequence: Sequence, slot: int) -> None:
        if (adapter := sequence.request.adapter) is None:
            return
        if adapter.digest not in self._places:
            if (place := len(self._places)) == self._size:
                place = self._places.pop(next(d for d in self._places if d not in self._users))
            self._places[adapter.digest] = place
            self._new.append((place, adapter))
            self.loads += 1
        self._users[adapter.digest] += 1
        self._arrivals[slot] = self._places[adapter.digest]

    def release(self, sequence: Sequence) -> None:
        if (adapter := sequence.request.adapter) is None:
            return
        if sequence.slot is not None:
            self._places.move_to_end(adapter.digest)
            self._users -= Counter([adapter.digest])
        if sequence in self.held or adapter.digest not in self._users:
            for other in self.held - {sequence}:
                self._waiting.add(other)
            self.held.clear()

    def planned(self, plan: SchedulerOutput) -> None:
        plan.new_adapters, plan.adapter_places = self._new, self._arrivals
        self._new, self._arrivals = [], {}
