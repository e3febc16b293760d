"""What the runtime needs of an encoder of media, whatever the modality."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from llm_proto.media import MAX_MEDIA_TOKENS, Media


class MediaEncoder(ABC):
    """Turns one item into the embeddings of the prompt tokens that stand for it.

    Each item is encoded alone, so that its bits never depend on the batch.
    """

    has_grid = False  # whether its tokens have rotary positions in two dimensions (M-RoPE)
    is_bidirectional = False  # whether an item's tokens see each other both ways in the model
    most_tokens = MAX_MEDIA_TOKENS  # of an item. A step has room for so many more if they do.
    deepstack = 0  # the model's first layers that each add more of its results: `Batch.deepstack`

    @property
    def patches_per_token(self) -> int:
        """The rows that it computes for each token, by which the scheduler budgets its work."""
        return 1

    @abstractmethod
    def __call__(self, data: NDArray[Any], /) -> Tensor:
        """Encode an item's data as [the item's tokens, (1 + deepstack) * hidden size]."""

    @abstractmethod
    def check(self, item: Media) -> None:
        """Raise `InvalidRequest` unless the item's data would give exactly its tokens."""

    @abstractmethod
    def warm_up_inputs(self, most_tokens: int) -> Iterable[NDArray[Any]]:
        """Inputs that use every kernel between them. The largest must come first."""

    def grid(self, item: Media) -> tuple[int, int]:
        """The item's tokens, down and across."""
        return 1, item.tokens
