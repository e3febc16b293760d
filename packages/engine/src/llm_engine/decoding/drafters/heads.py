"""Drafts with Medusa, EAGLE or MTP heads, from the target's hidden states."""

from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.input_buffers import CapturedForward, InputBuffers
from llm_engine.decoding.drafters.base import DrafterBuffers, DrafterFactory, TargetModel
from llm_engine.decoding.drafters.network import NetworkDrafter
from llm_engine.models.eagle import EagleHead, load_eagle
from llm_engine.models.head_checkpoint import HeadCheckpoint
from llm_engine.models.medusa import Medusa
from llm_engine.scheduling.output import ScheduledDrafts, SchedulerOutput
from llm_engine.scheduling.slots import Indices
from llm_engine.scheduling.spec_decode.draft_length import DrafterInfo
from llm_proto.hub.model_files import ModelFiles
from llm_proto.speculation import SpeculativeConfig

_LONGEST = 5


def medusa(target: TargetModel, files: ModelFiles) -> DrafterFactory:
    """Load Medusa heads for the target."""
    checkpoint = HeadCheckpoint(files)
    target.check_memory(checkpoint.elements * target.backend.dtype.itemsize)
    heads = Medusa(
        checkpoint, target.backend, target.model, target.config.num_speculative_tokens or _LONGEST
    )
    info = DrafterInfo(len(heads.heads), (0.4,), has_passes=True)
    taps = (len(target.model.decoder.blocks),)
    return DrafterFactory("medusa", info, partial(MedusaDrafter, heads, target.config), taps=taps)


def eagle(target: TargetModel, files: ModelFiles) -> DrafterFactory:
    """Load an EAGLE or EAGLE-3 head for the target."""
    checkpoint = HeadCheckpoint(files)
    target.check_memory(checkpoint.elements * target.backend.dtype.itemsize)
    head = load_eagle(
        files.read_json("config.json"),
        checkpoint,
        target.backend,
        target.model,
        target.max_model_len,
    )
    return with_own_kv(type(head).__name__.lower(), head, target, prior=0.6)


def with_own_kv(name: str, head: EagleHead, target: TargetModel, prior: float) -> DrafterFactory:
    """The drafter for a head that has attention. `prior` is the acceptance to expect."""
    info = DrafterInfo(target.config.num_speculative_tokens or _LONGEST, (prior,), has_passes=True)
    build = partial(EagleDrafter, head, target.config)
    return DrafterFactory(name, info, build, head.caches, head.taps, head.digest)


class HeadDrafter(NetworkDrafter):
    """A drafter that carries each slot's hidden state from the end of a step to the next draft."""

    def __init__(self, size: int, config: SpeculativeConfig, buffers: DrafterBuffers) -> None:
        super().__init__(config, buffers)
        backend, slots = buffers.backend, len(buffers.state.lengths)
        rows = min(slots, backend.capacity.tokens)
        self.inputs = InputBuffers(backend, rows, rows, caches=buffers.caches, singles=True)
        self.carried = backend.zeros(slots, size, dtype=backend.activation_dtype)

    def logits(
        self, depth: int, rows: Indices, plan: SchedulerOutput, drafts: ScheduledDrafts
    ) -> tuple[Tensor, Tensor]:
        ones = np.ones_like(rows)
        sizes = self.inputs.fill(plan.slots[rows], ones, ones * depth)
        graph = self.passes[min(depth, len(self.passes) - 1)].graph
        return graph(*sizes)[0], self.inputs.batch.slots

    def carry(self, hidden: Tensor, sequences: int) -> None:
        """Keep each sequence's hidden state, from the last of its rows that the target kept."""
        backend, batch = self.buffers.backend, self.buffers.batch
        last = backend.gather(hidden, batch.last_rows[:sequences])
        backend.put(self.carried, last, batch.slots[:sequences])


class MedusaDrafter(HeadDrafter):
    """Drafts each token with its own head, all from the target's last hidden state."""

    def __init__(self, heads: Medusa, config: SpeculativeConfig, buffers: DrafterBuffers) -> None:
        assert buffers.batch.features is not None
        self._heads, self._features = heads, buffers.batch.features
        super().__init__(self._features.shape[1], config, buffers)
        steps = [partial(self._guess, head) for head in range(len(heads.heads))]
        self.passes = [CapturedForward(buffers.backend, step, self.inputs.batch) for step in steps]

    def after_step(self, tokens: int, entries: int, sequences: int) -> None:
        self.carry(self._features, sequences)

    def _guess(self, head: int, batch: Batch) -> tuple[Tensor, ...]:
        return (self._heads.logits(head, self.buffers.backend.gather(self.carried, batch.slots)),)


class EagleDrafter(HeadDrafter):
    """Drafts with an EAGLE or MTP head, which has its own KV and runs after each target step.

    Its KV at a position is of the target's state there and the token after it. So the last position
    of a shared prefix may be of another request's next token. That can only make a draft a little
    worse.
    """

    def __init__(self, head: EagleHead, config: SpeculativeConfig, buffers: DrafterBuffers) -> None:
        super().__init__(head.size, config, buffers)
        self._head = head
        self.passes = [
            CapturedForward(buffers.backend, step, self.inputs.batch)
            for step in (self._first, self._next)
        ]
        self._kv_pass = CapturedForward(
            buffers.backend, self._extend_kv, replace(buffers.batch, caches=buffers.caches)
        )

    def after_step(self, tokens: int, entries: int, sequences: int) -> None:
        self.carry(self._kv_pass.graph(tokens, entries)[0], sequences)

    def capture(self) -> None:
        super().capture()
        self._kv_pass.capture()

    def _extend_kv(self, batch: Batch) -> tuple[Tensor, ...]:
        assert batch.features is not None
        return (self._advance(self._head.fuse(batch.features), batch),)

    def _first(self, batch: Batch) -> tuple[Tensor, ...]:
        return (self._head.logits(self.buffers.backend.gather(self.carried, batch.slots)),)

    def _next(self, batch: Batch) -> tuple[Tensor, ...]:
        backend = self.buffers.backend
        backend.prepare(batch, self.buffers.state)
        hidden = self._advance(backend.gather(self.carried, batch.token_slots), batch)
        backend.put(self.carried, hidden, batch.token_slots)
        return (self._head.logits(hidden),)

    def _advance(self, hidden: Tensor, batch: Batch) -> Tensor:
        next_ids = self.buffers.backend.drafting.successors(batch, self.buffers.state)
        return self._head.forward(hidden, next_ids, batch)
