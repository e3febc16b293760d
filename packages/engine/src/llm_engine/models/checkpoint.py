"""Reads a model's tensors from its safetensors files."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from llm_engine.exhaustion import is_out_of_memory
from llm_engine.models.tensors import TensorSource
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles

_MOST_RESIDENT = 2**26  # bytes
_PIECE = 2**22  # elements that are compared at a time


class TensorEntry(NamedTuple):
    """Where one tensor is stored, and its shape and type."""

    path: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it, such as F8_E4M3

    @property
    def itemsize(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return max(int(bits[0]) // 8, 1) if bits else 1


class Checkpoint(TensorSource):
    """A model's safetensors files. It hashes the tensors that are read, and notes their names."""

    def __init__(
        self, files: ModelFiles, is_quiet: bool = False, names: Sequence[str] = ()
    ) -> None:
        """`names` are files to read in place of the model's own."""
        self._is_quiet, self._names = is_quiet, names
        self.entries = self._list(files)
        self.names_read: set[str] = set()
        self._shards: dict[Path, Any] = {}
        self._resident = 0  # bytes that have been read from those
        self._digest = xxhash.xxh3_128()
        self._progress: tqdm[Any] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    @property
    def elements(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries.values())

    def shape(self, name: str) -> tuple[int, ...]:
        return self.entries[name].shape

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self.shape(name) if name in self else None

    def weight_bytes(self, plain: int) -> int:
        """The memory that the weights take, at `plain` bytes each."""
        return self.elements * plain

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.read_part(name, shape, ())

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        tensor, stored = self.load(name, shape, part), self.shape(name)
        if stored != shape or tensor.dtype.itemsize < 2 or not tensor.is_floating_point():
            raise SetupError(
                f"The tensor {name!r} is {tensor.dtype} {list(stored)}, but the config calls "
                f"for unquantized {list(shape)}."
            )
        return tensor

    def load(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        """Read part of a tensor of any type, or all if its shape differs.

        The caller checks both.
        """
        if name not in self.entries:
            raise SetupError(f"The checkpoint has no tensor {name!r}, which its config calls for.")
        shard, is_cut = self._shard_of(self.entries[name]), part and self.shape(name) == shape
        tensor: Tensor = shard.get_slice(name)[part] if is_cut else shard.get_tensor(name)
        tensor = tensor.contiguous()
        self._note(name, tensor, tensor.numel())
        return tensor

    def _list(self, files: ModelFiles) -> dict[str, TensorEntry]:
        entries = {}
        for path in files.fetch(self._names or files.weight_files()):
            with _open(path) as shard:
                for name in shard.offset_keys():
                    found = shard.get_slice(name)
                    entries[name] = TensorEntry(path, tuple(found.get_shape()), found.get_dtype())
        return entries

    def _note(self, name: str, data: Tensor, elements: int) -> None:
        """Count the stored `data` of so many elements of a tensor as read."""
        self.names_read.add(name)
        self._digest.update(data.view(-1).view(torch.uint8).numpy().data)
        if self._progress is None:
            self._progress = tqdm(
                desc="Loading weights",
                total=self.elements,
                unit="",
                unit_scale=True,
                disable=self._is_quiet or None,
            )
        self._progress.update(elements)

    def are_equal(self, one: str, other: str) -> bool:
        pairs = zip(self._pieces(one), self._pieces(other), strict=True)
        return self.shape(one) == self.shape(other) and all(torch.equal(*pair) for pair in pairs)

    def is_zero(self, name: str) -> bool:
        return not any(piece.any() for piece in self._pieces(name))

    def finish(self) -> bytes:
        """Close the files, and return a digest of every tensor that was read."""
        self._shards.clear()
        if self._progress is not None:
            self._progress.update(self.elements - self._progress.n)  # buffers that no layer needs
            self._progress.close()
        return self._digest.digest()

    def _pieces(self, name: str) -> Iterator[Tensor]:
        """A tensor's rows in float32, a few at a time. They do not count as read."""
        entry, shape = self.entries[name], self.shape(name)
        if not shape:
            yield self._shard_of(entry).get_tensor(name).float()
            return
        rows = max(_PIECE // max(math.prod(shape[1:]), 1), 1)
        for start in range(0, shape[0], rows):
            yield self._shard_of(entry).get_slice(name)[start : min(start + rows, shape[0])].float()

    def _shard_of(self, entry: TensorEntry) -> Any:
        """The open file that has a tensor.

        Files are opened anew now and then, so that the pages of tensors already read do not stay
        resident. Not each time: that parses the header, and quantized experts put 70,000 tensors in
        one.
        """
        if self._resident > _MOST_RESIDENT:
            self._shards, self._resident = {}, 0
        if entry.path not in self._shards:
            self._shards[entry.path] = _open(entry.path)
        self._resident += math.prod(entry.shape) * entry.itemsize
        return self._shards[entry.path]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(f"Cannot read the weights in {path}: {error}.") from None
