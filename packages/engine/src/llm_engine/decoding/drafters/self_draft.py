"""Drafts with a copy of the target's own weights in 4 bits, where prompt lookup has nothing."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.input_buffers import CapturedForward, InputBuffers
from llm_engine.decoding.drafters.base import DrafterBuffers, DrafterFactory, TargetModel
from llm_engine.decoding.drafters.lookup_first import after_lookup
from llm_engine.decoding.drafters.network import NetworkDrafter
from llm_engine.layers.attention_cache import attention_shapes
from llm_engine.models.base import Model
from llm_engine.scheduling.output import ScheduledDrafts, SchedulerOutput
from llm_engine.scheduling.slots import Indices
from llm_engine.scheduling.spec_decode.draft_length import DrafterInfo
from llm_proto.errors import SetupError
from llm_proto.speculation import SpeculativeConfig

_LONGEST, _PRIOR, _STEADINESS = 7, 0.85, 4


def obstacle(target: TargetModel) -> str | None:
    """Why the target cannot draft for itself, if it cannot."""
    model = target.model
    if name := target.copier.loader.quantization.name:
        return f"needs unquantized weights, and these are {name}: a copy would be little faster"
    if model.decoder.pipeline.size > 1:
        return "does not work with --pipeline-parallel-size: no stage has all of the model's KV"
    if model.input_encoder:
        return "does not work with an encoder-decoder model"
    if model.states:
        return "does not work with a hybrid model: the copy cannot share its recurrent states"
    if len(attention_shapes(model.caches)) < len(model.caches):
        return "can share only attention's KV with a model, and this one keeps more"
    return None


def load(target: TargetModel, keep_free: int = 0) -> DrafterFactory:
    """Make the copy, as long as so many bytes stay free."""
    if reason := obstacle(target):
        raise SetupError(f"self_draft {reason}. Use ngram.")
    config = target.config
    target.check_memory(target.copier.size)
    network = partial(CopyDrafter, target.copier.build(target.backend, keep_free), config)
    longest = config.num_speculative_tokens or _LONGEST
    info = DrafterInfo(longest, (_PRIOR,), has_passes=True, shares_kv=True, steadiness=_STEADINESS)
    return after_lookup(DrafterFactory("self_draft", info, network), target)


class CopyDrafter(NetworkDrafter):
    """Drafts with one pass of the copy for each token, on the target's own KV.

    So it needs no prefill and no catching up, and reads exact keys and values for the past.

    Its own entries are provisional. The pass for draft token i writes the position of the token
    before it, which the target computes later in the same step, and each layer writes before it
    reads. If a draft breaks off, the entries left over lie past the sequence's end, as those of
    rejected drafts do. A block is saved only after the step that completes it.
    """

    def __init__(self, copy: Model, config: SpeculativeConfig, buffers: DrafterBuffers) -> None:
        super().__init__(config, buffers)
        self._copy = copy
        backend, target = buffers.backend, buffers.batch
        rows = min(backend.capacity)
        offsets = None
        if target.offsets is not None:  # only media's tokens have any
            offsets = backend.zeros(rows, target.offsets.shape[1], dtype=torch.int32)
        shared = {"caches": target.caches, "adapters": target.adapters, "shifts": target.shifts}
        self._inputs = InputBuffers(backend, rows, rows, singles=True, offsets=offsets, **shared)
        self.passes = [CapturedForward(backend, self._forward, self._inputs.batch)]

    def logits(
        self, depth: int, rows: Indices, plan: SchedulerOutput, drafts: ScheduledDrafts
    ) -> tuple[Tensor, Tensor]:
        ones = np.ones_like(rows)
        sizes = self._inputs.fill(plan.slots[rows], ones, ones + depth)
        return self.passes[0].graph(*sizes)[0], self._inputs.batch.slots

    def _forward(self, batch: Batch) -> tuple[Tensor, ...]:
        self.buffers.backend.prepare(batch, self.buffers.state)
        return (self._copy.head(self._copy.forward(batch)),)
