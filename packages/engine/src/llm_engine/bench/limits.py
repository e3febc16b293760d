"""Measures a device's memory bandwidth and its rate of matrix arithmetic."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from llm_engine.backends.contract import Backend
from llm_engine.backends.parameters import Activation

_SECONDS = 0.5  # for each way of measuring


class DeviceLimits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def measure_limits(backend: Backend) -> DeviceLimits:
    """Each is the better of what torch and the backend's own product reach, on random data."""
    backend.trim()
    size = min(2**31 if backend.device_memory else 2**29, backend.free_memory() // 8)
    side = min(8192 if backend.device_memory else 2048, int((size / 4) ** 0.5) // 128 * 128)

    def random(rows: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(rows, side, dtype=dtype, device=backend.device).uniform_(-1, 1)

    tall = random(size // side // backend.dtype.itemsize, backend.dtype)
    x, copy = random(side, backend.activation_dtype), torch.empty_like(tall)
    packed, square = (backend.pack(weight, None, Activation.NONE) for weight in (tall, x))
    bandwidth = max(
        2 * tall.nbytes * _rate(backend, lambda: copy.copy_(tall)),
        packed.nbytes * _rate(backend, lambda: backend.linear(x[:1], packed)),
    )
    products = max(
        _rate(backend, lambda: x @ x.T), _rate(backend, lambda: backend.linear(x, square))
    )
    return DeviceLimits(bandwidth, 2 * side**3 * products)


def _rate(backend: Backend, work: Callable[[], object]) -> float:
    """Calls a second, in the best of some rounds."""
    best, deadline, calls = 0.0, time.perf_counter() + _SECONDS, 1
    while calls < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        backend.synchronize()
        best, calls = max(best, calls / (time.perf_counter() - start)), min(2 * calls, 16)
    return best
