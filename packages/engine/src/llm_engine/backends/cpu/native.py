"""Loads the C++ kernels and calls them. ctypes releases the GIL for each call."""

import ctypes
import functools
import os
import threading
import weakref
from collections import deque
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_void_p
from importlib.metadata import distribution
from pathlib import Path

from torch import Tensor

from llm_proto.errors import SetupError

Value = Tensor | float | str | None


class _Argument(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_char_p),
        ("data", c_void_p),
        ("rows", c_int64),
        ("columns", c_int64),
        ("stride", c_int64),
        ("number", c_double),
    )


_SIGNATURES = {
    "instruction_sets": (c_char_p,),
    "vector_lanes": (c_int,),
    "has_format": (c_bool, c_char_p),
    "pool_new": (c_void_p, c_int),
    "pool_delete": (None, c_void_p),
    "pool_submit": (c_int64, c_void_p, c_void_p),
    "pool_wait": (None, c_void_p, c_int64),
    "graph_new": (c_void_p,),
    "graph_delete": (None, c_void_p),
    "graph_add": (c_char_p, c_void_p, c_char_p, c_int, c_void_p, c_void_p, c_int),
}


def instruction_sets() -> list[str]:
    """Those that this machine can run, best first."""
    names: bytes = _load("portable").instruction_sets()
    return [isa for isa in names.decode().split() if _path(isa).exists()]


class Kernels:
    """The library for the best instruction set, or for `THROUGHLINE_CPU_ISA`."""

    def __init__(self) -> None:
        usable = instruction_sets()
        self.isa = os.environ.get("THROUGHLINE_CPU_ISA") or usable[0]
        if self.isa not in usable:
            raise SetupError(
                f"THROUGHLINE_CPU_ISA is {self.isa!r}, but this CPU runs only {', '.join(usable)}."
            )
        self.library = _load(self.isa)
        self.lanes: int = self.library.vector_lanes()

    def has_format(self, name: str) -> bool:
        return bool(self.library.has_format(name.encode()))


class Launches:
    """A list of kernel launches. These hold addresses only, so their tensors go in `owned`."""

    def __init__(self, kernels: Kernels) -> None:
        self._library = kernels.library
        self.handle = self._library.graph_new()
        self.owned: list[Value] = []
        weakref.finalize(self, self._library.graph_delete, self.handle).atexit = False

    def add(self, op: str, rows: int, count: Tensor | None, arguments: dict[str, Value]) -> None:
        """Add a launch over `rows` rows, or over as many as `count` holds when it runs."""
        array = (_Argument * len(arguments))(*map(_argument, arguments.items()))
        address = None if count is None else count.data_ptr()
        error = self._library.graph_add(self.handle, op.encode(), rows, address, array, len(array))
        if error is not None:
            raise ValueError(f"{op}: {error.decode()}")


class Stream:
    """Threads that run launches in the order given, while Python goes on."""

    def __init__(self, kernels: Kernels, threads: int) -> None:
        self._library = library = kernels.library
        self._pool = pool = library.pool_new(threads)
        self._pending: deque[tuple[int, Launches]] = deque()
        self._releasing = threading.Lock()
        self.last_ticket = 0
        # The finalizer holds on to what is pending, since the pool runs that before it ends.
        weakref.finalize(self, lambda _: library.pool_delete(pool), self._pending)

    def submit(self, launches: Launches) -> None:
        self.last_ticket = self._library.pool_submit(self._pool, launches.handle)
        self._pending.append((self.last_ticket, launches))

    def wait(self, ticket: int) -> None:
        """From any thread."""
        self._library.pool_wait(self._pool, ticket)
        with self._releasing:
            while self._pending and self._pending[0][0] <= ticket:
                self._pending.popleft()


def _path(isa: str) -> Path:
    return Path(str(distribution("llm-engine").locate_file(f"llm_engine.libs/kernels-{isa}.so")))


@functools.cache
def _load(isa: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_path(isa)))
    except OSError as error:
        raise SetupError(f"Cannot load the CPU kernels; reinstall llm-engine. ({error})") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _argument(item: tuple[str, Value]) -> _Argument:
    name, value = item
    if isinstance(value, str):
        return _Argument(name.encode(), value.encode())
    if not isinstance(value, Tensor):
        return _Argument(name.encode(), b"none", number=value or 0)
    shape, strides = value.shape, value.stride()
    if len(shape) > 2 or (strides[-1] != 1 and shape[-1] > 1):
        raise ValueError(f"{name} must be a vector, or a matrix with contiguous rows")
    dtype = str(value.dtype).removeprefix("torch.").encode()
    rows, columns = (*shape, 1)[:2]
    return _Argument(name.encode(), dtype, value.data_ptr(), rows, columns, strides[0])
