"""What the runtime needs of a drafter, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache, SlotState
from llm_engine.backends.contract import Backend
from llm_engine.layers.mixer import Cache
from llm_engine.models.base import Model
from llm_engine.models.int4_copy import Int4Copier
from llm_engine.scheduling.output import ScheduledDrafts, SchedulerOutput
from llm_engine.scheduling.spec_decode.draft_length import DrafterInfo
from llm_proto.hub.model_files import ModelFiles
from llm_proto.speculation import SpeculativeConfig


@dataclass(frozen=True)
class TargetModel:
    """The model that a drafter is loaded for, with the settings of speculation."""

    config: SpeculativeConfig
    backend: Backend
    model: Model
    files: ModelFiles
    max_model_len: int
    is_dummy: bool
    check_memory: Callable[[int], None]  # before so many more bytes of weights are loaded
    copier: Int4Copier
    on_all_ranks: Callable[[bool], bool]  # whether that holds on each of them; all must ask


@dataclass(frozen=True)
class DrafterBuffers:
    """The model runner's buffers that a drafter works on."""

    backend: Backend
    state: SlotState
    batch: Batch  # the target's
    caches: tuple[LayerCache, ...]  # the drafter's own, under the target's block tables
    vocab_size: int


class Drafter(ABC):
    """Proposes sequences' next tokens for the target to verify. It only queues work."""

    @abstractmethod
    def draft(self, plan: SchedulerOutput, drafts: ScheduledDrafts) -> None:
        """Queue the drafts. Called before the target's pass, whose batch is already filled."""

    @abstractmethod
    def warm_up(self) -> None:
        """Launch every kernel, on empty batches."""

    def capture(self) -> None:  # noqa: B027
        """Record the drafter's passes, so that they are cheap to repeat."""

    def adjust_choices(self, chosen: Tensor, logits: Tensor) -> None:  # noqa: B027
        """Change the target's choices if the acceptance rule does, before drafts are compared."""

    def after_step(self, tokens: int, entries: int, sequences: int) -> None:  # noqa: B027
        """Called once each step of the target is committed, whether or not it had drafts."""


@dataclass(frozen=True)
class DrafterFactory:
    """A drafter's loaded weights, on which each model runner builds its own `Drafter`."""

    name: str
    info: DrafterInfo
    build: Callable[[DrafterBuffers], Drafter]
    caches: Sequence[Cache] = ()
    taps: tuple[int, ...] = ()  # the target's layers that it reads
    # If its KV is written in every step, that goes to a KV store with the target's, under this.
    digest: bytes = b""
