"""What the runtime needs of an encoder-decoder model's encoder, and the one for token ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.layers.decoder import Decoder
from llm_proto.errors import InvalidRequest
from llm_proto.media import TEXT, Media
from llm_proto.request import check_token_ids, input_too_long, no_tokens


class InputEncoder(ABC):
    """Turns a request's `encoder_input` into the states that the decoder attends to.

    An input attends only to itself, so its bits never depend on the batch.
    """

    modality: ClassVar[str]
    takes_several: ClassVar[bool] = False  # inputs in one pass, with their data end to end
    most_tokens: int  # of its results in one pass
    shape: AttentionShape  # of this rank's part of its attention

    @abstractmethod
    def __call__(self, data: NDArray[Any], batch: Batch, /) -> Tensor:
        """Encode an input as [its tokens, hidden size].

        `batch` has a span of rows for each input, its request's adapter, and one cache of `shape`.
        """

    @abstractmethod
    def check(self, item: Media) -> None:
        """Raise `InvalidRequest` unless the data would give its tokens, at most `most_tokens`."""

    @abstractmethod
    def blank(self, tokens: int) -> Media:
        """An input for warming up and timing: the smallest that has at least so many tokens."""


@dataclass
class TextEncoder(InputEncoder):
    """An encoder of token ids, which has a result for each."""

    modality: ClassVar[str] = TEXT
    takes_several: ClassVar[bool] = True

    stack: Decoder
    # From ids and their positions to the stack's residual stream and its first update.
    embed: Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]
    shape: AttentionShape
    vocab_size: int
    most_tokens: int

    def __call__(self, data: NDArray[Any], batch: Batch, /) -> Tensor:
        ids = self.stack.final_norm.backend.upload(data)
        return self.stack(*self.embed(ids, batch.positions), batch)

    def check(self, item: Media) -> None:
        if item.data.dtype != np.int32 or item.data.shape != (item.tokens,):
            raise InvalidRequest("prompt: the encoder needs a list of token ids.", "prompt")
        if not item.tokens:
            raise no_tokens()
        if item.tokens > self.most_tokens:
            raise input_too_long(f"{item.tokens:,}", self.most_tokens)
        check_token_ids("prompt", (int(item.data.min()), int(item.data.max())), self.vocab_size)

    def blank(self, tokens: int) -> Media:
        return Media.of(self.modality, np.zeros(tokens, np.int32), 0, tokens)
