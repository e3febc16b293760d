"""Sampling noise as a pure function of seed, position and token. backends/noise.py defines it."""

import triton
import triton.language as tl


@triton.jit
def noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _mix64(_mix64(seed.to(tl.uint64, bitcast=True)) + position.to(tl.uint64))


@triton.jit
def exponential_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix32(_mix32(tokens.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u). Small values decide the draw, so they must not be lost in the subtraction.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return tl.where(u < 1 / 16, series, -tl.log(1 - u))


@triton.jit
def _mix64(x: tl.tensor) -> tl.tensor:
    x += 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


@triton.jit
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
