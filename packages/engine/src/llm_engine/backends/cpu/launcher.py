"""Runs a kernel now, or records it for later; and finds the memory for its results."""

from collections.abc import Callable

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Graph
from llm_engine.backends.cpu.native import Kernels, Launches, Stream, Value
from llm_engine.backends.cpu.recording import Recording

_MOST_QUEUED_BYTES = 2**24


class Launcher:
    def __init__(self, kernels: Kernels, threads: int) -> None:
        self._kernels = kernels
        self._stream = Stream(kernels, threads)
        self._queued_bytes = 0
        self._recording: Recording | None = None

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the launches so far."""
        ticket = self._stream.last_ticket

        def wait() -> None:
            self._stream.wait(ticket)
            self._queued_bytes = 0

        return wait

    def capture(self, step: Callable[[Batch], tuple[Tensor, ...]], batch: Batch) -> Graph:
        self._recording = recording = Recording(self._kernels, batch)
        try:
            with recording:
                results = step(batch)
        finally:
            self._recording = None

        def replay(tokens: int, entries: int) -> tuple[Tensor, ...]:
            self._stream.submit(recording.launches)
            return results

        return replay

    def activations(self, rows_of: Tensor, features: int, copies: int = 1) -> Tensor:
        """With `copies` rows for each of those."""
        # Rows are an odd number of cache lines apart, or a tile's would compete for one cache set.
        stride = (-(-features // 16) | 1) * 16
        return self.allocate(rows_of, copies * stride, torch.float32).view(-1, stride)[:, :features]

    def encoded(self, rows_of: Tensor, size: int, copies: int) -> Tensor:
        """Likewise, with rows of at least `size` bytes."""
        stride = (-(-size // 64) | 1) * 64
        return self.allocate(rows_of, copies * stride, torch.uint8).view(-1, stride)

    def allocate(self, rows_of: Tensor, per_row: int, dtype: torch.dtype) -> Tensor:
        if self._recording is not None:
            return self._recording.allocate(len(rows_of) * per_row, dtype, rows_of)
        # A queued op keeps its tensors alive, so do not get far ahead of the threads.
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            self.mark()()
        self._queued_bytes += len(rows_of) * per_row * dtype.itemsize
        return torch.empty(len(rows_of) * per_row, dtype=dtype)

    def launch(self, op: str, rows_of: Tensor, /, **arguments: Value) -> None:
        """Over as many rows as `rows_of` has in use."""
        if self._recording is not None:
            self._recording.add(op, rows_of, arguments)
        else:
            launches = Launches(self._kernels)
            launches.add(op, len(rows_of), None, arguments)
            launches.owned += arguments.values()
            self._stream.submit(launches)


def fields_of(*records: object) -> dict[str, Value]:
    """The records' tensors and numbers. Kernels pick their arguments by name."""
    fields = (item for record in records for item in vars(record).items())
    return {name: value for name, value in fields if isinstance(value, Value | int)}
