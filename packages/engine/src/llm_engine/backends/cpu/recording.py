"""Captures a step as a list of kernel launches, to be replayed in one native call."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cpu.arguments import Value, written
from llm_engine.backends.cpu.native import Kernels, Launches
from llm_engine.backends.host import lazy_zeros

_METADATA = {"__get__", "__len__", "data_ptr", "dim", "numel", "size", "stride"}
_METADATA |= {"storage_offset", "untyped_storage"}
_ALLOCATIONS = {"empty", "empty_like", "frombuffer"}
_VIEWS = {
    "__getitem__",
    "chunk",
    "flatten",
    "narrow",
    "reshape",
    "split",
    "split_with_sizes",
    "unflatten",
    "view",
}


class Recording(TorchFunctionMode):
    """Lists launches instead of running them. While it is entered, torch may compute nothing.

    It is made at the batch's full size. Each launch reads its number of rows from `batch.sizes`
    when it runs, so nothing is padded and one recording serves every step.
    """

    def __init__(self, kernels: Kernels, batch: Batch) -> None:
        super().__init__()
        self.launches = Launches(kernels)
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)  # buffers, by size
        self._intermediates: set[int] = set()
        # By address: the number that says how many of a tensor's rows are in use.
        tokens, entries = batch.sizes.split(1)
        by_entry = batch.slots, batch.last_rows, batch.first_rows
        self._counts: dict[int, Tensor] = {
            **{t.data_ptr(): tokens for t in batch.by_token.values()},
            **{t.data_ptr(): entries for t in by_entry if t is not None},
        }

    def allocate(self, elements: int, dtype: torch.dtype, rows_of: Tensor) -> Tensor:
        """Allocates an intermediate. Once the step drops it, a later op gets the same memory."""
        size = elements * dtype.itemsize
        spare = self._spare[size]
        buffer = spare.pop() if spare else lazy_zeros(size, dtype=torch.uint8)
        loan = (ctypes.c_byte * size).from_address(buffer.data_ptr())  # dies with its last view
        weakref.finalize(loan, spare.append, buffer).atexit = False
        self.launches.owned.append(buffer)
        self._intermediates.add(buffer.data_ptr())
        self._counts[buffer.data_ptr()] = self._count_of(rows_of)
        return torch.frombuffer(loan, dtype=dtype)

    def add(self, op: str, rows_of: Tensor, arguments: dict[str, Value]) -> None:
        self.launches.add(op, len(rows_of), self._count_of(rows_of), written(arguments))
        self.launches.owned += [
            value
            for value in arguments.values()
            if isinstance(value, Tensor) and _storage(value) not in self._intermediates
        ]

    def _count_of(self, tensor: Tensor) -> Tensor:
        has_first_row = tensor.dim() == 2 and tensor.storage_offset() < tensor.stride(0)
        is_columns = has_first_row and _storage(tensor) in self._intermediates
        count = self._counts.get(_storage(tensor) if is_columns else tensor.data_ptr())
        if count is None:
            raise RuntimeError("A captured op's rows must come from the batch or from another op.")
        return count

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func.__name__
        if name in _METADATA or name in _ALLOCATIONS:
            return func(*args, **kwargs or {})
        if name in _VIEWS:
            result = func(*args, **kwargs or {})
            first = result if isinstance(result, Tensor) else result[0]
            if _storage(first) == _storage(args[0]):
                return result
        raise RuntimeError(
            f"The torch op {name!r} ran in a captured step, and a replay would leave it out. "
            "Use a backend op."
        )


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
