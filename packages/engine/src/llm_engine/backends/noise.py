"""Sampling noise: a pure function of seed, position and token id, the same on every backend.

A draw takes the token with the highest probability over noise. No generator state exists, so any
worker can continue any request.
"""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1


def exponential_noise(seed: int, position: int, vocab_size: int) -> NDArray[np.float32]:
    """The noise of every token for the choice of the token at `position`."""
    key = _mix64(_mix64(seed) + position)
    tokens = np.arange(vocab_size, dtype=np.uint32)
    hashes = _mix32(_mix32(tokens ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    uniform = np.minimum(((hashes >> 1).astype(np.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return np.asarray(-np.log1p(-uniform), np.float32)


def _mix64(x: int) -> int:
    """One step of SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def _mix32(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The finalizer of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = np.multiply(x ^ x >> shift, np.uint32(factor))
    return x
