"""Loads the C++ kernels and calls them. ctypes releases the GIL for each call."""

import ctypes
import functools
import os
import weakref
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p
from importlib.metadata import distribution

from torch import Tensor

from llm_proto.errors import SetupError

Value = Tensor | float | None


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
    "pool_new": (c_void_p, c_int),
    "pool_delete": (None, c_void_p),
    "graph_new": (c_void_p,),
    "graph_delete": (None, c_void_p),
    "graph_add": (c_char_p, c_void_p, c_char_p, c_int, c_void_p, c_void_p, c_int),
    "graph_run": (c_char_p, c_void_p, c_void_p),
}


def instruction_sets() -> list[str]:
    """Those that this machine can run, best first."""
    names: bytes = _load("portable").instruction_sets()
    return names.decode().split()


class Kernels:
    """The library for the best instruction set, or for `THROUGHLINE_CPU_ISA`, and its threads."""

    def __init__(self, threads: int) -> None:
        usable = instruction_sets()
        self.isa = os.environ.get("THROUGHLINE_CPU_ISA") or usable[0]
        if self.isa not in usable:
            raise SetupError(
                f"THROUGHLINE_CPU_ISA is {self.isa!r}, but this CPU runs only {', '.join(usable)}."
            )
        self.library = _load(self.isa)
        self.lanes: int = self.library.vector_lanes()
        self.pool = self.library.pool_new(threads)
        weakref.finalize(self, self.library.pool_delete, self.pool).atexit = False


class Launches:
    """A list of kernel launches. It holds addresses only: the caller keeps the tensors alive."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._graph = kernels.library.graph_new()
        weakref.finalize(self, kernels.library.graph_delete, self._graph).atexit = False

    def add(self, op: str, rows: int, count: Tensor | None, arguments: dict[str, Value]) -> None:
        """Add a launch over `rows` rows, or over as many as `count` holds when it runs."""
        array = (_Argument * len(arguments))(*map(_argument, arguments.items()))
        address = None if count is None else count.data_ptr()
        add = self._kernels.library.graph_add
        _raise_if(add(self._graph, op.encode(), rows, address, array, len(array)))

    def run(self) -> None:
        _raise_if(self._kernels.library.graph_run(self._graph, self._kernels.pool))


@functools.cache
def _load(isa: str) -> ctypes.CDLL:
    path = distribution("llm-engine").locate_file(f"llm_engine.libs/kernels-{isa}.so")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise SetupError(f"Cannot load the CPU kernels; reinstall llm-engine. ({error})") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _argument(item: tuple[str, Value]) -> _Argument:
    name, value = item
    if not isinstance(value, Tensor):
        return _Argument(name.encode(), b"none", number=value or 0)
    if value.numel() and (value.dim() > 2 or value.stride(-1) != 1):
        raise ValueError(f"{name} must be a vector, or a matrix with contiguous rows")
    dtype = str(value.dtype).removeprefix("torch.").encode()
    rows, columns = (*value.shape, 1)[:2]
    return _Argument(name.encode(), dtype, value.data_ptr(), rows, columns, value.stride(0))


def _raise_if(message: bytes | None) -> None:
    if message is not None:
        raise RuntimeError(f"CPU kernel: {message.decode()}")
