"""An image as the engine gets it: pixels at the size that the model takes, and their place."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

MAX_IMAGE_TOKENS = 4096


@dataclass(frozen=True, eq=False)
class Image:
    """One run of the encoder. A picture that its model cuts into tiles is one of these for each."""

    pixels: NDArray[np.uint8]  # [height, width, RGB]
    position: int  # of the first token in the prompt that stands for it
    tokens: int
    digest: bytes  # of the pixels

    @classmethod
    def of(cls, pixels: NDArray[np.uint8], position: int, tokens: int) -> "Image":
        """It hashes the pixels, which takes a while."""
        digest = hashlib.sha256(np.array(pixels.shape, "<i4").tobytes())
        digest.update(np.ascontiguousarray(pixels).data)
        return cls(pixels, position, tokens, digest.digest())

    def salted(self, salt: str) -> "Image":
        """The same image, under a digest that the encoder's cache tells from other salts'."""
        return replace(self, digest=hashlib.sha256(self.digest + salt.encode()).digest())

    @property
    def end(self) -> int:
        return self.position + self.tokens
