"""Keeps the image encoder to its budget for a step, and its cache to its size."""

from collections import OrderedDict

import numpy as np

from llm_engine.scheduling.output import MediaChunk, SchedulerOutput
from llm_engine.scheduling.plugins.base import SchedulerPlugin
from llm_engine.scheduling.policy import SchedulerState
from llm_engine.scheduling.sequence import Sequence


class EncoderCacheManager(SchedulerPlugin):
    """An image is encoded in the first step that has a token of it, unless it is in the cache.

    Nothing is pinned there. An image that is dropped between two chunks is only encoded again.
    """

    def __init__(
        self, view: SchedulerState, patches: int, token_patches: int, cache_tokens: int
    ) -> None:
        """A step may encode so many `patches`, of which `token_patches` make one token."""
        self.encoded = 0
        self._table, self._token_patches = view.table, token_patches
        self._budget, self._size = patches // token_patches, cache_tokens
        self._slots: set[int] = set()  # of the sequences that have images
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._granted: dict[bytes, int] = {}  # for the step that is being planned

    def extra_tokens(self, sequence: Sequence) -> int:
        new = (image for image in sequence.request.images if image.digest not in self._cached)
        return self._token_patches * sum(image.tokens for image in new)

    def reserve(self, sequence: Sequence, slot: int) -> None:
        if sequence.request.images:
            self._slots.add(slot)

    def release(self, sequence: Sequence) -> None:
        self._slots -= {sequence.slot}

    def limit(self, sequence: Sequence, start: int, count: int) -> int:
        for image in sequence.request.images:
            is_new = image.digest not in self._cached and image.digest not in self._granted
            if is_new and image.position < start + count and image.end > start:
                if self._granted and sum(self._granted.values()) + image.tokens > self._budget:
                    return max(image.position - start, 0)
                self._granted[image.digest] = image.tokens
        return count

    def planned(self, plan: SchedulerOutput) -> None:
        self._granted.clear()
        if not self._slots:
            return
        rows, used = plan.counts.cumsum() - plan.counts, set()
        for i in np.flatnonzero(np.isin(plan.slots, list(self._slots))).tolist():
            images = self._table.sequences[slot := int(plan.slots[i])].request.images
            end = int(self._table.computed[slot])
            if (start := end - int(plan.counts[i])) >= images[-1].end:
                continue
            plan.image_chunks.append(MediaChunk(int(rows[i]), start, end, images))
            for image in images:
                if image.position < end and image.end > start:
                    if self._cached.pop(image.digest, None) is None:
                        self.encoded, plan.is_typical = self.encoded + 1, False
                    self._cached[image.digest] = image.tokens
                    used.add(image.digest)
        while (
            used
            and sum(self._cached.values()) > self._size
            and next(iter(self._cached)) not in used
        ):
            plan.dropped_images.append(self._cached.popitem(last=False)[0])
