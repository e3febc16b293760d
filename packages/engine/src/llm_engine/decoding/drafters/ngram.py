"""Prompt lookup: drafts what followed the last few tokens when they came before."""

from functools import partial

import numpy as np
import torch

from llm_engine.decoding.drafters.base import Drafter, DrafterBuffers, DrafterFactory, TargetModel
from llm_engine.scheduling.output import ScheduledDrafts, SchedulerOutput
from llm_engine.scheduling.spec_decode.draft_length import DrafterInfo

# For no match, and for matches of 1, 2, 4, 8 and 16 tokens or more.
_PRIORS = (0.0, 0.2, 0.35, 0.55, 0.75, 0.9)
LONGEST, _LEAST, _MOST = 11, 2, 16


def load(target: TargetModel) -> DrafterFactory:
    config = target.config
    most = config.prompt_lookup_max or max(_MOST, config.prompt_lookup_min or 0)
    least = config.prompt_lookup_min or min(_LEAST, most)
    grades = range(min(least.bit_length(), len(_PRIORS) - 1), most.bit_length() + 1)
    priors = tuple(prior * (grade in grades) for grade, prior in enumerate(_PRIORS))
    info = DrafterInfo(config.num_speculative_tokens or LONGEST, priors)
    return DrafterFactory("ngram", info, partial(NgramDrafter, least, most))


class NgramDrafter(Drafter):
    """Drafts by matching n-grams against the sequence's own tokens.

    Its drafts are certain, and for those the ratio rule is the same as matching.
    """

    def __init__(self, least: int, most: int, buffers: DrafterBuffers) -> None:
        self._sizes = least, most
        self._buffers = buffers
        self._widths = buffers.backend.zeros(
            len(buffers.batch.slots), len(_PRIORS), dtype=torch.int32
        )
        self._uploaded = np.zeros((0, len(_PRIORS)), np.int32)

    def draft(self, plan: SchedulerOutput, drafts: ScheduledDrafts) -> None:
        if not np.array_equal(drafts.widths, self._uploaded):
            self._buffers.backend.write(self._widths[: len(plan)], drafts.widths)
            self._uploaded = drafts.widths
        self._match(len(plan))

    def warm_up(self) -> None:
        self._match(1)

    def _match(self, sequences: int) -> None:
        buffers, slots = self._buffers, self._buffers.batch.slots[:sequences]
        buffers.backend.drafting.match(slots, self._widths[:sequences], *self._sizes, buffers.state)
