"""Writes a launch's arguments as the `Argument`s of csrc/op.h."""

import ctypes
import functools
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Value = Tensor | NDArray[Any] | float | str | None

_ARGUMENT = struct.Struct("PPPqqqd")  # name, type, data, rows, columns, stride, number
ARGUMENT_BYTES = _ARGUMENT.size
# The names and types so far, which are never freed. There are only so many.
_strings: dict[bytes, ctypes.Array[ctypes.c_char]] = {}


def fields_of(*records: object) -> dict[str, Value]:
    """The records' tensors, numbers and names. Kernels pick their arguments by name."""
    fields = (item for record in records for item in vars(record).items())
    return {n: value for n, value in fields if isinstance(value, Tensor | int | float | str | None)}


def written(arguments: dict[str, Value]) -> bytes:
    return b"".join(map(_argument, arguments, arguments.values()))


def _argument(name: str, value: Value) -> bytes:
    if isinstance(value, Tensor):
        shape, strides, data = tuple(value.shape), value.stride(), value.data_ptr()
    elif isinstance(value, np.ndarray):
        shape, data = value.shape, value.ctypes.data
        strides = tuple(stride // value.itemsize for stride in value.strides)
    elif isinstance(value, str):
        return _ARGUMENT.pack(_address(name), _address(value), 0, 0, 0, 0, 0)
    else:
        return _ARGUMENT.pack(_address(name), _address("none"), 0, 0, 0, 0, value or 0)
    if len(shape) > 2 or (strides[-1] != 1 and shape[-1] > 1):
        raise ValueError(f"{name} must be a vector, or a matrix with contiguous rows")
    rows, columns = (*shape, 1)[:2]
    return _ARGUMENT.pack(_address(name), _address(value.dtype), data, rows, columns, strides[0], 0)


@functools.cache
def _address(name: object) -> int:
    text = str(name).removeprefix("torch.").encode()
    return ctypes.addressof(_strings.setdefault(text, ctypes.create_string_buffer(text)))
