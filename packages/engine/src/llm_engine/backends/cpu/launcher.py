"""Runs a kernel now, or records it for later; and finds the memory for its results."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Graph
from llm_engine.backends.cpu.arguments import Value, fields_of, written
from llm_engine.backends.cpu.native import Kernels, Launches, Stream
from llm_engine.backends.cpu.recording import Recording

_MOST_QUEUED_BYTES = 2**24


class Launcher:
    """Queues C++ kernels by name, or records them during a capture, and allocates their results."""

    def __init__(self, kernels: Kernels, threads: int) -> None:
        self._kernels, self.threads = kernels, threads
        self._stream = Stream(kernels, threads)
        self._queued_bytes = 0
        self._records: dict[int, bytes] = {}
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
        """Allocates float32 rows: `copies` for each of `rows_of`."""
        # Rows are an odd number of cache lines apart, or a tile's would compete for one cache set.
        stride = (-(-features // 16) | 1) * 16
        return self.allocate(rows_of, copies * stride, torch.float32).view(-1, stride)[:, :features]

    def encoded(self, rows_of: Tensor, size: int, copies: int) -> Tensor:
        """Allocates rows as `activations` does, of at least `size` bytes."""
        stride = (-(-size // 64) | 1) * 64
        return self.allocate(rows_of, copies * stride, torch.uint8).view(-1, stride)

    def allocate(self, rows_of: Tensor, per_row: int, dtype: torch.dtype) -> Tensor:
        if self._recording is not None:
            return self._recording.allocate(len(rows_of) * per_row, dtype, rows_of)
        # A queued op keeps its tensors alive, so do not get far ahead of the threads.
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            self.mark()()
        elements = rows_of.shape[0] * per_row
        self._queued_bytes += elements * dtype.itemsize
        return torch.empty(elements, dtype=dtype)

    def launch(self, op: str, rows_of: Tensor, /, *lasting: object, **arguments: Value) -> None:
        """Queues the kernel `op`, over as many rows as `rows_of` has in use.

        The fields of the `lasting` records are arguments too. They must not change, since they are
        written only once for all the steps that use them.
        """
        if self._recording is not None:
            self._recording.add(op, rows_of, fields_of(*lasting) | arguments)
        else:
            launches = Launches(self._kernels)
            given = b"".join([written(arguments), *map(self._written, lasting)])
            launches.add(op, rows_of.shape[0], None, given)
            launches.owned += arguments, lasting
            self._stream.submit(launches)

    def _written(self, record: object) -> bytes:
        if (key := id(record)) not in self._records:
            self._records[key] = written(fields_of(record))
            weakref.finalize(record, self._records.pop, key).atexit = False
        return self._records[key]
