"""Keeps media encoders to their budget for a step, and their cache to its size."""

from collections import OrderedDict
from collections.abc import Mapping

import numpy as np

from llm_engine.scheduling.cost import StepWork
from llm_engine.scheduling.output import MediaChunk, SchedulerOutput
from llm_engine.scheduling.plugins.base import AdmissionPlugin
from llm_engine.scheduling.sequence import Sequence
from llm_engine.scheduling.state import SchedulerState
from llm_proto.media import Media


class EncoderCacheManager(AdmissionPlugin):
    """Decides when media are encoded: in the first step that has a token of one, unless cached.

    Nothing is pinned. An item that is dropped between two chunks is only encoded again.
    """

    def __init__(
        self,
        state: SchedulerState,
        patches: int,
        token_patches: Mapping[str, int],
        cache_tokens: int,
    ) -> None:
        """A step may encode so many `patches`, and a token takes `token_patches` of them."""
        self.encoded = 0
        self._table, self._cost, self._token_patches = state.table, state.cost, token_patches
        self._budget, self._size = patches, cache_tokens
        self._slots: set[int] = set()  # of the sequences that have media
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._granted: dict[bytes, int] = {}  # patches, in the step that is being planned

    def extra_tokens(self, sequence: Sequence) -> int:
        new = (item for item in sequence.request.media if item.digest not in self._cached)
        return sum(map(self._patches, new))

    def reserve(self, sequence: Sequence, slot: int) -> None:
        if sequence.request.media:
            self._slots.add(slot)

    def release(self, sequence: Sequence) -> None:
        self._slots -= {sequence.slot}

    def limit(self, sequence: Sequence, start: int, count: int) -> int:
        for item in sequence.request.media:
            is_new = item.digest not in self._cached and item.digest not in self._granted
            if is_new and item.position < start + count and item.end > start:
                patches = self._patches(item)
                if self._granted and sum(self._granted.values()) + patches > self._budget:
                    return max(item.position - start, 0)
                self._granted[item.digest] = patches
        return count

    def planned(self, plan: SchedulerOutput) -> None:
        self._granted.clear()
        if not self._slots:
            return
        rows, used = plan.counts.cumsum() - plan.counts, set()
        for i in np.flatnonzero(np.isin(plan.slots, list(self._slots))).tolist():
            media = self._table.sequences[slot := int(plan.slots[i])].request.media
            end = int(self._table.computed[slot])
            if (start := end - int(plan.counts[i])) >= media[-1].end:
                continue
            plan.media_chunks.append(MediaChunk(int(rows[i]), start, end, media))
            for item in media:
                if item.position < end and item.end > start:
                    if self._cached.pop(item.digest, None) is None:
                        self.encoded, plan.is_typical = self.encoded + 1, False
                        as_prompt = StepWork().plus(0, self._patches(item))
                        plan.encoder_seconds += self._cost.predict(as_prompt)
                    self._cached[item.digest] = item.tokens
                    used.add(item.digest)
        while (
            used
            and sum(self._cached.values()) > self._size
            and next(iter(self._cached)) not in used
        ):
            plan.dropped_media.append(self._cached.popitem(last=False)[0])

    def _patches(self, item: Media) -> int:
        return self._token_patches[item.modality] * item.tokens
