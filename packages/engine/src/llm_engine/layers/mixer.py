"""The part of a block that mixes tokens, and the caches in which it keeps earlier ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.contract import Backend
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

    The scheduler and the model runner know a layer only by its `caches`. A mixer binds its ops when
    it is built, so that a backend that lacks one is refused at start-up.
    """

    backend: Backend
    index: int  # of its first cache in `Batch.caches`

    @property
    @abstractmethod
    def caches(self) -> tuple[Cache, ...]: ...

    @property
    @abstractmethod
    def parameters(self) -> int:
        """The weights that multiply each token."""

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Maps the normalized residual stream to its update, [tokens, hidden size]."""
