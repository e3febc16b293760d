"""Reads a part of a quantized module's tensors, and checks them against its config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from llm_engine.backends.quantized import Coding
from llm_engine.models.checkpoint import Checkpoint
from llm_proto.errors import SetupError

INTEGERS = {4: Coding.INT4, 8: Coding.INT8}  # by bits

_SCALES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e8m0fnu, torch.uint8)


@dataclass(frozen=True)
class QuantizedModule:
    """A module whose weight is [outputs, inputs], of which `rows` and `columns` are wanted."""

    checkpoint: Checkpoint
    name: str  # of its weight
    outputs: int
    inputs: int
    rows: range
    columns: range
    # If its tensors are stacks, as of experts: how many matrices they have, and which is wanted.
    stack: int | None = None
    index: int = 0
    is_transposed: bool = False  # whether its matrices are stored with their two axes swapped

    def shape(self, tensor: str) -> tuple[int, ...] | None:
        """The shape of one matrix's part of a tensor, as if that were not transposed."""
        if (shape := self.checkpoint.stored_shape(self._name(tensor))) is None:
            return None
        own = shape[1:] if self._is_stacked(tensor) else shape
        return own[::-1] if self.is_transposed else own

    def is_of(self, tensor: str, dtype: Literal["I8", "U8", "I32"]) -> bool:
        entry = self.checkpoint.entries.get(self._name(tensor))
        return entry is not None and entry.dtype == dtype

    def read(
        self, tensor: str, dtypes: Sequence[torch.dtype], shape: tuple[int, ...], *part: range
    ) -> Tensor:
        is_swapped, is_stacked = self.is_transposed and len(shape) == 2, self._is_stacked(tensor)
        if is_swapped:
            shape, part = shape[::-1], (*part, *map(range, shape[len(part) :]))[::-1]
        if self.stack is not None and is_stacked:
            shape, part = (self.stack, *shape), (range(self.index, self.index + 1), *part)
        name, cuts = self._name(tensor), tuple(slice(own.start, own.stop) for own in part)
        found, stored = self.checkpoint.load(name, shape, cuts), self.checkpoint.shape(name)
        if found.dtype not in dtypes or stored != shape:
            raise self.damage(
                tensor,
                f"is {found.dtype} {list(stored)}, but the config calls for "
                f"{' or '.join(map(str, dtypes[:3]))} {list(shape)}",
            )
        found = found[0] if is_stacked else found
        return found.T.contiguous() if is_swapped else found

    def packed(
        self,
        tensor: str,
        bits: int,
        shape: tuple[int, int],
        part: tuple[range, range],
        dim: int,
        *,
        order: Sequence[int] = (),
        addend: int = 0,
    ) -> Tensor:
        """Signed codes, from a tensor that has unsigned ones in words of 32 bits along `dim`.

        `shape` and `part` count codes, and `dim` is last in the result. Code i of a word is its
        `order[i]`th from the low end. `addend` is added to each word first.
        """
        each, wanted = 32 // bits, part[dim]
        sizes, cuts = list(shape), list(part)
        sizes[dim] = count(shape[dim], each)
        cuts[dim] = range(wanted.start // each, count(wanted.stop, each))
        words = self.read(tensor, [torch.int32], tuple(sizes), *cuts).movedim(dim, 1) + addend
        codes: Tensor = words.flatten().view(torch.uint8)
        if bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=1)
        codes = (codes.view(len(words), -1, each) - 2 ** (bits - 1)).view(torch.int8)
        codes = torch.stack([codes[..., i] for i in order], dim=2) if order else codes
        return codes.flatten(1).narrow(1, wanted.start % each, len(wanted))

    def unpacked(self, coding: Coding) -> Tensor:
        """The codes of a `weight` that has a byte for each."""
        dtype = torch.float8_e4m3fn if coding is Coding.FP8 else torch.int8
        shape = self.outputs, self.inputs
        codes = self.read("weight", [dtype], shape, self.rows, self.columns).view(torch.int8)
        if coding is Coding.FP8 and (codes & 127).max() == 127:
            raise self.damage("weight", "has values that are not numbers")
        if coding is Coding.INT4 and not -8 <= codes.min() <= codes.max() < 8:
            raise self.damage("weight", "has values of more than the config's 4 bits")
        return codes

    def scales(
        self,
        tensor: str,
        shape: tuple[int, ...],
        *part: range,
        dtypes: Sequence[torch.dtype] = _SCALES,
    ) -> Tensor:
        """Scales in float32. Bytes are E8M0: exponents of two, with a bias of 127."""
        stored = self.read(tensor, dtypes, shape, *part)
        is_bytes = stored.dtype == torch.uint8
        scales = (stored.view(torch.float8_e8m0fnu) if is_bytes else stored).float()
        if not scales.isfinite().all():
            raise self.damage(tensor, "has values that are not finite")
        return scales

    def grid(self, tensor: str, block: tuple[int, int]) -> tuple[int, ...]:
        """The shape of a tensor with a value for each block. A vector may lack its other axis."""
        rows, groups = count(self.outputs, block[0]), count(self.inputs, block[1])
        shape = self.shape(tensor)
        is_flat = groups == 1 and (shape == (rows,) or (shape == () and rows == 1))
        return shape if is_flat and shape is not None else (rows, groups)

    def by_row(self, values: Tensor, block: tuple[int, int], run: int = 0) -> Tensor:
        """Spread a value for each block to [rows, groups]. Blocks start anew after `run` rows."""
        rows, run = torch.arange(self.rows.start, self.rows.stop), run or self.outputs
        each = count(run, block[0])
        blocks = values.view(self.outputs // run * each, -1)
        return blocks[rows // run * each + rows % run // block[0]]

    def groups(self, size: int, tensor: str | None = None) -> Tensor:
        """The group of each column: as that tensor says, or else they follow each other."""
        if tensor is None:
            return torch.arange(self.columns.start, self.columns.stop) // size
        groups = self.read(tensor, [torch.int32, torch.int64], (self.inputs,))
        most = count(self.inputs, size)
        if not 0 <= groups.min() <= groups.max() < most:
            raise self.damage(
                tensor, f"names groups from {groups.min()} to {groups.max()}, and there are {most}"
            )
        return groups[self.columns.start : self.columns.stop]

    def damage(self, tensor: str, fault: str) -> SetupError:
        """The error for a tensor that does not agree with the config."""
        return SetupError(
            f"The tensor {self._name(tensor)!r} {fault}. The checkpoint is damaged, or does not "
            "go with its config.json: download or export it again."
        )

    def _name(self, tensor: str) -> str:
        return stored_name(self.checkpoint, self.name, tensor)

    def _is_stacked(self, tensor: str) -> bool:
        """Whether a tensor has a part for each matrix. One number may serve them all."""
        shape = self.checkpoint.stored_shape(self._name(tensor))
        return self.stack is not None and shape not in ((), (1,))


def stored_name(checkpoint: Checkpoint, weight: str, tensor: str) -> str:
    """The name of one of the tensors that go with the weight that is named `weight`.

    A module has them beside its weight. A bare parameter, such as a stack of experts, has them as
    its suffixes: `gate_up_proj_weight_scale`, or `gate_up_proj_scale_inv` for `weight_scale_inv`.
    """
    if tensor == "weight":
        return weight
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + tensor
    short = f"{weight}_{tensor.removeprefix('weight_')}"
    return short if short in checkpoint else f"{weight}_{tensor}"


def count(total: int, each: int) -> int:
    """The number of parts of size `each` in `total`, of which the last may be short."""
    return -(-total // each)
