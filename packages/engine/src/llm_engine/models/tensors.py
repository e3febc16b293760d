"""Reads a checkpoint's tensors by name, whole or in part, plain or quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, Self

import torch
from torch import Tensor

from llm_engine.backends.quantized import Quantized, concatenate
from llm_engine.layers.sharding import as_slice
from llm_proto.errors import SetupError


class TensorSource(Protocol):
    """Whatever gives tensors by name, such as a checkpoint."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        return self.read(name, shape)[part]

    def read_quantized(
        self, module: str, shape: tuple[int, int], rows: range, columns: range
    ) -> Quantized | None:
        """Read part of a module's weight, if it is stored quantized. `read` widens such a one."""
        return None

    def read_stacked(
        self, name: str, shape: tuple[int, int, int], index: int, rows: range, columns: range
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
        self,
        name: str,
        shape: tuple[int, int, int],
        held: range,
        rows: Sequence[range],
        columns: range,
    ) -> Tensor | Quantized:
        """Read some rows and columns of the `held` matrices of a stack."""
        read = partial(self.checkpoint.read_stacked, self.prefix + name, shape)
        found = (read(index, part, columns) for index in held for part in rows)
        if (first := next(found)) is None:
            return join([self.read(name, *shape, part=[held, part, columns]) for part in rows], 1)
        whole = self.fuse([first, *filter(None, found)], [name])
        assert isinstance(whole, Quantized)
        return whole.stacked(len(held))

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
    return torch.cat([torch.arange(part.start, part.stop) for part in parts])


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    if parts[0].is_meta:  # there torch.cat imports the compiler, which takes seconds
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return torch.empty(shape, dtype=parts[0].dtype, device="meta")
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)
