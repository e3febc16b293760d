"""Media as the engine gets them: an encoder's input, and the prompt tokens that stand for it."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

MAX_MEDIA_TOKENS = 16384  # of one item; as many as Qwen's published processors allow
TEXT = "text"  # the modality of an encoder input that is token ids
MEDIA_DTYPES = {"uint8": "u1", "int16": "<i2", "int32": "<i4", "float32": "<f4"}  # as they are sent


@dataclass(frozen=True, eq=False)
class Media:
    """The input of one run of an encoder. A picture that is cut into tiles has an item for each.

    As `Request.encoder_input` it has no place in the prompt: its position is 0, and its `tokens`
    are the encoder's results, to which the decoder attends.
    """

    modality: str  # which of the model's encoders takes it
    data: NDArray[Any]  # of an "image": uint8 [height, width, RGB], at the size that it takes
    position: int  # of the first token in the prompt that stands for it
    tokens: int
    digest: bytes  # of its modality and its data

    @classmethod
    def of(cls, modality: str, data: NDArray[Any], position: int, tokens: int) -> Self:
        """Make an item with its digest. Hashing large data takes a while."""
        if data.dtype.name not in MEDIA_DTYPES:
            raise TypeError(f"Media must be of {', '.join(MEDIA_DTYPES)}, and not {data.dtype}.")
        digest = hashlib.sha256(f"{modality} {data.dtype.str} {data.shape} ".encode())
        digest.update(np.ascontiguousarray(data).data)
        return cls(modality, data, position, tokens, digest.digest())

    def salted(self, salt: str) -> Self:
        """Copy the item under a digest that the encoder cache tells from those of other salts."""
        return replace(self, digest=hashlib.sha256(self.digest + salt.encode()).digest())

    @property
    def end(self) -> int:
        return self.position + self.tokens
