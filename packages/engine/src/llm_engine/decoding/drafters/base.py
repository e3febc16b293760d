"""What the runtime needs of a drafter, and what it gives one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache, SlotState
from llm_engine.backends.contract import Backend
from llm_engine.layers.mixer import Cache
from llm_engine.models.base import Model
from llm_engine.scheduling.output import ScheduledDrafts, SchedulerOutput
from llm_engine.scheduling.spec_decode.draft_length import DrafterInfo
from llm_proto.hub.model_files import ModelFiles
from llm_proto.speculation import SpeculativeConfig


@dataclass(frozen=True)
class TargetModel:
    """What a drafter is loaded for."""

    config: SpeculativeConfig
    backend: Backend
    model: Model
    files: ModelFiles
    max_model_len: int
    is_dummy: bool
    check_memory: Callable[[int], None]  # before so many more bytes of weights are loaded


@dataclass(frozen=True)
class DrafterBuffers:
    """A runner's buffers."""

    backend: Backend
    state: SlotState
    batch: Batch  # the target's
    caches: tuple[LayerCache, ...]  # the drafter's own, under the target's block tables
    vocab_size: int


class Drafter(ABC):
    """Like the runner, it only queues work."""

    @abstractmethod
    def draft(self, plan: SchedulerOutput, drafts: ScheduledDrafts) -> None:
        """Before the target's step, whose sequences are already in its batch."""

    @abstractmethod
    def warm_up(self) -> None:
        """Launch every kernel, on empty batches."""

    def capture(self) -> None:  # noqa: B027
        """Make its passes cheap to repeat."""

    def adjust_choices(self, chosen: Tensor, logits: Tensor) -> None:  # noqa: B027
        """It may change the target's choices, before drafts are compared with them."""

    def after_step(self, tokens: int, entries: int, sequences: int) -> None:  # noqa: B027
        """After every step of the target has been committed, whether or not it had drafts."""


@dataclass(frozen=True)
class DrafterFactory:
    """A drafter whose weights are loaded. Each runner builds its own on them."""

    name: str
    info: DrafterInfo
    build: Callable[[DrafterBuffers], Drafter]
    caches: Sequence[Cache] = ()
    taps: tuple[int, ...] = ()  # the target's layers that it reads
    # If its KV is written in every step, that goes to a KV store with the target's, under this.
    digest: bytes = b""
