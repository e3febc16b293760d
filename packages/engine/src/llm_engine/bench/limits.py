"""Measures a device's memory bandwidth and its rate of matrix arithmetic."""

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from llm_engine.backends.contract import Backend
from llm_engine.backends.parameters import Activation, Matrix

_SECONDS = 0.5  # for each way of measuring
_FEWEST_ROWS = 64  # of a product whose limit is arithmetic


class DeviceLimits(NamedTuple):
    """A device's measured memory bandwidth and rate of arithmetic."""

    bytes_per_second: float
    flops_per_second: float


def excess_note(share: float) -> dict[str, str]:
    """A row of a report for a run that beat the limits, as it can since they are measured too."""
    cause = "the device was busier when its limits were measured, or weights stay in its cache"
    return {"Over the limit": cause} if share > 1 else {}


def measure_limits(backend: Backend, matrices: Iterable[Matrix] = ()) -> DeviceLimits:
    """Measure the best rates that torch and the backend's own product reach, on random data.

    A model's `matrices` are timed too, since quantized ones may multiply faster than floats.
    """
    backend.trim()
    size = min(2**31 if backend.device_memory else 2**29, backend.free_memory() // 8)
    side = min(8192 if backend.device_memory else 2048, int((size / 4) ** 0.5) // 128 * 128)

    def random(rows: int, dtype: torch.dtype, width: int = side) -> torch.Tensor:
        return torch.empty(rows, width, dtype=dtype, device=backend.device).uniform_(-1, 1)

    def flops_with(matrix: Matrix) -> float:
        """The FLOP/s of this matrix, with no more work or result than the square product's."""
        most = min(side**3 // matrix.parameters, side**2 // max(matrix.inputs, matrix.outputs))
        x = random(max(min(most, side), _FEWEST_ROWS), backend.activation_dtype, matrix.inputs)
        return 2 * len(x) * matrix.parameters * _rate(backend, lambda: backend.linear(x, matrix))

    tall = random(size // side // backend.dtype.itemsize, backend.dtype)
    x, copy = random(side, backend.activation_dtype), torch.empty_like(tall)
    packed, square = (backend.pack(weight, None, Activation.NONE) for weight in (tall, x))
    bandwidth = max(
        2 * tall.nbytes * _rate(backend, lambda: copy.copy_(tall)),
        packed.nbytes * _rate(backend, lambda: backend.linear(x[:1], packed)),
    )
    plain = 2 * side**3 * _rate(backend, lambda: x @ x.T)
    return DeviceLimits(bandwidth, max(plain, *map(flops_with, [square, *matrices])))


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
