"""The part of a block that mixes tokens, and the caches in which it keeps earlier ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.contract import Backend
from llm_engine.backends.states import StateShape
from llm_engine.scheduling.cache.specs import CacheSpec


class Cache(ABC):
    """State that a layer keeps between steps: its spec, and its view of the pool's bytes."""

    @property
    @abstractmethod
    def spec(self) -> CacheSpec: ...

    @abstractmethod
    def allocate(self, blocks: int, block_size: int) -> Tensor:
        """Returns zeros for so many blocks, of any type. Raises `SetupError` if it cannot."""

    @abstractmethod
    def view(self, blocks: Tensor, block_table: Tensor, block_size: int) -> LayerCache:
        """Returns it as ops take it. `blocks` is uint8 [blocks, `spec.block_bytes(block_size)`]."""


@dataclass(frozen=True)
class Mixer(ABC):
    """The sublayer that lets a token see earlier ones, such as attention.

    The scheduler and the model runner know a layer only by its `caches` and `states`. A mixer binds
    its ops when it is built, so that a backend that lacks one is refused at start-up.
    """

    backend: Backend
    index: int  # of its first cache in `Batch.caches`
    state_index: int = field(default=0, kw_only=True)  # of its first state in `Batch.states`

    @property
    def caches(self) -> tuple[Cache, ...]:
        """What it keeps for each token."""
        return ()

    @property
    def states(self) -> tuple[StateShape, ...]:
        """What it keeps for each sequence: the recurrent state of each of its scan ops."""
        return ()

    @property
    def exchanged(self) -> int:
        """The most columns that its ranks gather or sum, if that may exceed the hidden size."""
        return 0

    @property
    def attended(self) -> tuple[AttentionShape, ...]:
        """The shapes by which to count its attention's work, if they are not its caches'."""
        return ()

    @property
    @abstractmethod
    def parameters(self) -> int:
        """The weights that multiply each token."""

    def linked(self, earlier: Mapping[int, "Mixer"]) -> "Mixer":
        """Returns it ready to run after these mixers of its pipeline stage, which are by layer."""
        return self

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps the normalized residual stream to its update, [tokens, hidden size]."""


@dataclass(frozen=True)
class NoMixer(Mixer):
    """Stands for the mixer of a block that is only a feed-forward network."""

    @property
    def parameters(self) -> int:
        return 0

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError
