"""Reads a model's tensors from its safetensors files."""

import math
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from llm_engine.models.weights import Source
from llm_proto.errors import SetupError
from llm_proto.model_files import ModelFiles


class Checkpoint(Source):
    def __init__(self, files: ModelFiles, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._paths: dict[str, Path] = {}
        self.elements = 0
        for path in files.fetch(files.weight_files()):
            with _open(path) as shard:
                for name in shard.offset_keys():
                    self._paths[name] = path
                    self.elements += math.prod(shard.get_slice(name).get_shape())
        self._digest = xxhash.xxh3_128()
        self._progress: tqdm[Any] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def shape(self, name: str) -> tuple[int, ...]:
        with _open(self._paths[name]) as shard:
            return tuple(shard.get_slice(name).get_shape())

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.read_part(name, shape, ())

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if name not in self._paths:
            raise SetupError(f"The checkpoint has no tensor {name!r}, which its config calls for.")
        # Opened anew each time, so that the pages of tensors already read do not stay resident.
        with _open(self._paths[name]) as shard:
            stored = tuple((whole := shard.get_slice(name)).get_shape())
            is_cut = part and stored == shape
            tensor: Tensor = whole[part].contiguous() if is_cut else shard.get_tensor(name)
        if stored != shape or tensor.dtype.itemsize < 2 or not tensor.is_floating_point():
            raise SetupError(
                f"The tensor {name!r} is {tensor.dtype} {list(stored)}, but the config calls "
                f"for unquantized {list(shape)}."
            )
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        if self._progress is None:
            self._progress = tqdm(
                desc="Loading weights",
                total=self.elements,
                unit="",
                unit_scale=True,
                disable=self._is_quiet or None,
            )
        self._progress.update(tensor.numel())
        return tensor

    def finish(self) -> bytes:
        """Returns a digest of every tensor that was read."""
        if self._progress is not None:
            self._progress.update(self.elements - self._progress.n)  # buffers that no layer needs
            self._progress.close()
        return self._digest.digest()


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot read the weights in {path}: {error}.") from None
