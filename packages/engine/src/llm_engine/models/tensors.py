"""Reads a checkpoint's tensors by name, whole or in part, plain or quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from llm_engine.backends.quantized import Quantized, concatenate
from llm_engine.layers.sharding import as_slice
from llm_proto.errors import SetupError


class Stack(NamedTuple):
    """A tensor that has a matrix for each expert."""

    name: str
    shape: tuple[int, int, int]  # experts, outputs and inputs
    is_transposed: bool = False  # whether it is stored with its inputs before its outputs


class TensorSource(Protocol):
    """Whatever gives tensors by name, such as a checkpoint."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        return self.read(name, shape)[part]

    def read_number(self, name: str) -> float:
        """Read a vector of one element."""
        return float(self.read(name, (1,)))

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of a tensor in the files, if there are any and they have it."""
        return None

    def read_quantized(
        self, module: str, shape: tuple[int, int], rows: range, columns: range
    ) -> Quantized | None:
        """Read part of a module's weight, if it is stored quantized. `read` widens such a one."""
        return None

    def read_stacked(
        self, stack: Stack, index: int, rows: range, columns: range
    ) -> Quantized | None:
        """Read part of one matrix of a stack, if that is stored quantized."""
        return None


@dataclass(frozen=True)
class Tensors:
    """The tensors under a prefix. `tensors / "mlp"` goes one level down."""

    checkpoint: TensorSource
    prefix: str = field(default="", kw_only=True)

    def __truediv__(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def find(self, probe: str, *prefixes: str) -> Self:
        """Go under the prefix that has the tensor `probe`, as a family is saved in several ways."""
        choices = [self / prefix if prefix else self for prefix in prefixes]
        return next((choice for choice in choices if probe in choice), choices[0])

    def tables(self, table: Self, head: Self, is_tied: bool | None) -> tuple[Self, Self]:
        """The modules of the embedding and the output head. None ties them if no head is stored."""
        if is_tied is False or (is_tied is None and "weight" in head and "weight" in table):
            return table, head
        stored = head if "weight" in head and "weight" not in table else table
        return stored, stored

    def read(self, name: str, *shape: int, part: Sequence[range] = ()) -> Tensor:
        """Read a tensor that must have this shape. `part` says what to read of its first axes."""
        if all(len(kept) == size for kept, size in zip(part, shape, strict=False)):
            return self.checkpoint.read(self.prefix + name, shape)
        return self.checkpoint.read_part(self.prefix + name, shape, tuple(map(as_slice, part)))

    def read_matrix(
        self,
        module: str,
        shape: tuple[int, int],
        rows: range,
        columns: range,
        *,
        transposed: bool = False,
    ) -> Tensor | Quantized:
        """Read part of a module's weight. `module` ends with a dot, or is empty for this prefix."""
        stored = self.checkpoint.read_quantized((self.prefix + module)[:-1], shape, rows, columns)
        if stored is None and transposed:  # quantizers store such a module like any other
            return self.read(f"{module}weight", *shape[::-1], part=[columns, rows]).T
        return stored or self.read(f"{module}weight", *shape, part=[rows, columns])

    def read_rows(
        self,
        name: str,
        shape: tuple[int, int],
        rows: Sequence[range],
        columns: range,
        *,
        transposed: bool = False,
    ) -> Tensor | Quantized:
        """Read some rows of a module's weight, in any order. Neighbours are read at once."""
        runs = merged(sorted(rows, key=lambda part: part.start))
        parts = [
            self.read_matrix(f"{name}.", shape, r, columns, transposed=transposed) for r in runs
        ]
        read = parts[0] if len(parts) == 1 else self.fuse(parts, [name])
        if runs == merged(rows) or (isinstance(read, Tensor) and read.is_meta):
            return read
        return read[torch.searchsorted(numbers_of(runs), numbers_of(rows))]

    def read_stack(
        self, stack: Stack, held: range, rows: Sequence[range], columns: range
    ) -> Tensor | Quantized:
        """Read some rows and columns of the `held` matrices of a stack.

        `rows` are either whole runs, or every other row of one.
        """
        runs, picked = _spanned(rows)
        named = stack._replace(name=self.prefix + stack.name)
        found = (self.checkpoint.read_stacked(named, i, run, columns) for i in held for run in runs)
        if (first := next(found)) is None:
            plain = join([self._read_plain_stack(stack, held, run, columns) for run in runs], 1)
            return plain if picked is None or plain.is_meta else plain[:, picked]
        first.check_stackable()
        parts = (p if picked is None else p[picked] for p in chain([first], filter(None, found)))
        whole = self.fuse(list(parts), [stack.name])
        assert isinstance(whole, Quantized)
        return whole.stacked(len(held))

    def _read_plain_stack(self, stack: Stack, held: range, rows: range, columns: range) -> Tensor:
        name, (count, outputs, inputs), is_transposed = stack
        if is_transposed:
            return self.read(name, count, inputs, outputs, part=[held, columns, rows]).mT
        return self.read(name, count, outputs, inputs, part=[held, rows, columns])

    def fuse(self, parts: list[Tensor | Quantized], names: list[str]) -> Tensor | Quantized:
        """Join the rows of all the parts, which were read from the named modules."""
        packed = [part for part in parts if isinstance(part, Quantized)]
        if not packed:
            return join([part for part in parts if isinstance(part, Tensor)])
        if len(packed) < len(parts) or (whole := concatenate(packed)) is None:
            raise SetupError(
                f"{' and '.join(self.prefix + name for name in names)} run as one matrix, so they "
                "must be quantized alike: with the same bits, groups and order of inputs."
            )
        return whole


def merged(parts: Sequence[range]) -> list[range]:
    """The same numbers in the same order, in as few ranges as can be."""
    runs: list[range] = []
    for part in parts:
        continues = runs and runs[-1].stop == part.start
        runs.append(range(runs.pop().start, part.stop) if continues else part)
    return runs


def numbers_of(parts: Sequence[range]) -> Tensor:
    return torch.cat([torch.arange(part.start, part.stop, part.step) for part in parts])


def _spanned(rows: Sequence[range]) -> tuple[list[range], Tensor | None]:
    """The runs to read for these rows, and if the rows alternate, their places in the one run."""
    if all(part.step == 1 for part in rows):
        return merged(rows), None
    return [range(rows[0].start, rows[-1].stop)], numbers_of(rows) - rows[0].start


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    if parts[0].is_meta:  # there torch.cat imports the compiler, which takes seconds
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return torch.empty(shape, dtype=parts[0].dtype, device="meta")
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)
