"""Puts prompt lookup before a network, which then drafts only where a lookup promises less."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from llm_engine.decoding.drafters import ngram
from llm_engine.decoding.drafters.base import Drafter, DrafterBuffers, DrafterFactory, TargetModel
from llm_engine.scheduling.output import ScheduledDrafts, SchedulerOutput


def after_lookup(network: DrafterFactory, target: TargetModel) -> DrafterFactory:
    """The drafter with prompt lookup before it, where that can be."""
    # The ratio rule needs a distribution for each draft, and a GPU must not wait for the host.
    if target.config.acceptance == "ratio" or target.backend.pads:
        return network
    lookup = ngram.load(target)
    priors = (*network.info.priors, *lookup.info.priors[1:])
    return replace(
        network,
        info=replace(network.info, longest=lookup.info.longest, priors=priors),
        build=partial(LookupFirstDrafter, lookup.build, network.build),
    )


class LookupFirstDrafter(Drafter):
    """Drafts by prompt lookup, and with a network for the sequences that this leaves with none.

    The network's drafts have the grade 0. In a step that may have some, the host waits for the
    lookup, and so for the step before: that costs far less than a pass that nobody needs.
    """

    def __init__(
        self,
        lookup: Callable[[DrafterBuffers], Drafter],
        network: Callable[[DrafterBuffers], Drafter],
        buffers: DrafterBuffers,
    ) -> None:
        self._lookup, self._network = lookup(buffers), network(buffers)
        self._backend, self._state = buffers.backend, buffers.state

    def draft(self, plan: SchedulerOutput, drafts: ScheduledDrafts) -> None:
        self._lookup.draft(plan, drafts)
        if not drafts.widths[:, 0].any():
            return
        (drafted,) = self._backend.download([self._state.drafted])()
        lengths: NDArray[np.int64] = drafts.widths[:, 0].astype(np.int64)
        lengths[drafted[plan.slots] > 0] = 0
        if len(slots := plan.slots[lengths > 0]):
            self._backend.write(self._state.grades, np.zeros(len(slots), np.int32), slots)
            self._network.draft(plan, replace(drafts, most=lengths))

    def warm_up(self) -> None:
        self._lookup.warm_up()
        self._network.warm_up()

    def capture(self) -> None:
        self._network.capture()

    def after_step(self, tokens: int, entries: int, sequences: int) -> None:
        self._network.after_step(tokens, entries, sequences)
