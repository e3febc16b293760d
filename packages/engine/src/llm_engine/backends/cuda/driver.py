"""All that the backend asks of the CUDA runtime. Tests with no GPU replace this, and no more."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_proto.errors import SetupError

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Chip:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one program may have


class Driver:
    """One GPU. Work goes to the calling thread's current stream."""

    def __init__(self, device: str) -> None:
        try:
            self.device = torch.zeros(1, device="cuda" if device == "auto" else device).device
            found = torch.cuda.get_device_properties(self.device)
        except (RuntimeError, AssertionError, ValueError) as error:
            cause = str(error).splitlines()[0]
            raise SetupError(
                f"The cuda backend cannot use the device {device!r}: {cause}"
            ) from None
        self.chip = Chip(
            found.name,
            (found.major, found.minor),
            found.multi_processor_count,
            found.shared_memory_per_block_optin,
        )
        self._results = torch.cuda.Stream(self.device)
        self._captures = torch.cuda.Stream(self.device)
        self._blocks = torch.cuda.Stream(self.device)

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes. What torch keeps for reuse counts as taken."""
        return torch.cuda.mem_get_info(self.device)

    def trim(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def pinned(self, size: int) -> Bytes:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def copy_in(self, into: Tensor, pinned: Bytes) -> None:
        """Queue a copy. `pinned` must not change until a later `mark` is reached."""
        into.copy_(torch.from_numpy(pinned), non_blocking=True)

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work queued so far."""
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event.synchronize

    def copy_out(self, data: Tensor) -> Callable[[], Bytes]:
        """Copy on a side stream, so that the next step need not wait. `data` must not change."""
        host = torch.empty(len(data), dtype=torch.uint8, pin_memory=True)
        self._results.wait_stream(torch.cuda.current_stream())
        data.record_stream(self._results)
        with torch.cuda.stream(self._results):
            host.copy_(data, non_blocking=True)
            arrived = self.mark()

        def wait() -> Bytes:
            arrived()
            return host.numpy().copy()

        return wait

    @contextmanager
    def beside(self) -> Iterator[None]:
        """For any thread: its work neither waits for steps nor delays them, and is then done."""
        self.activate()
        with torch.cuda.stream(self._blocks):
            yield
            self.mark()()

    @contextmanager
    def capturing(self) -> Iterator[Callable[[], "Recorder"]]:
        """Gives a function that starts a graph. All such graphs share one memory pool."""
        pool, collects = torch.cuda.graph_pool_handle(), gc.isenabled()
        self.synchronize()
        gc.disable()  # freeing an old graph in the middle of a capture would spoil it
        try:
            with torch.cuda.stream(self._captures):
                yield lambda: Recorder(pool)
        finally:
            if collects:
                gc.enable()
        self.synchronize()


class Recorder:
    """From its creation until `end`, work is recorded and not run."""

    def __init__(self, pool: "torch.cuda._POOL_HANDLE") -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")

    def end(self) -> Callable[[], None]:
        """Returns a function that replays the work."""
        self._graph.capture_end()
        return self._graph.replay
