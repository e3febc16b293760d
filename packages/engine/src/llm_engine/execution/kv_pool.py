"""The tensors of the KV pool, and whole blocks of them as bytes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import LayerCache
from llm_engine.execution.kv_layout import KVLayout


class KVPool:
    """A block's number stands for a row in the target's tensors, and one in the drafter's."""

    def __init__(self, layout: KVLayout, blocks: int, max_model_len: int) -> None:
        self._backend = backend = layout.backend
        shape = (
            len(layout.groups),
            backend.capacity.sequences,
            -(-max_model_len // layout.block_size),
        )
        self._tables = backend.zeros(*shape, dtype=torch.int32)
        self._stored = [layout.allocate(blocks)]  # what a KV store gets
        self.caches = layout.caches(self._stored[0], self._tables)
        self.draft_caches: tuple[LayerCache, ...] = ()
        if (drafter := layout.drafter) is not None:
            tensors = drafter.allocate(blocks)
            self.draft_caches = drafter.caches(tensors, self._tables)
            self._stored += [tensors] if drafter.is_stored else []
        self.block_bytes = sum(t.shape[1] * t.element_size() for part in self._stored for t in part)

    def map_blocks(self, changes: NDArray[np.int64]) -> None:
        """Each row is a slot, an index, and a block for each group."""
        groups, slots, width = self._tables.shape
        places = (np.arange(groups) * slots + changes[:, :1]) * width + changes[:, 1:2]
        blocks = changes[:, 2:].clip(min=0).astype(np.int32)  # one that is gone is never read
        self._backend.write(self._tables.view(-1), blocks.ravel(), places.ravel())

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        rows = self._rows(into)
        for tensors, part in self._parts(rows):
            self._backend.read_blocks(tensors, blocks, part)
        if rows.itemsize == 1:  # fp8 has no infinity, and one NaN of each sign
            return np.asarray((rows.view(np.int8).max(axis=1) < 127) & (rows.max(axis=1) < 255))
        # As integers, those that are not finite are the greatest of each sign. That is far faster.
        limits = np.array([np.inf, -np.inf], rows.dtype)
        signed, unsigned = f"i{rows.itemsize}", f"u{rows.itemsize}"
        finite: NDArray[np.bool_] = rows.view(signed).max(axis=1) < limits.view(signed)[0]
        finite &= rows.view(unsigned).max(axis=1) < limits.view(unsigned)[1]
        return finite

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None:
        for tensors, part in self._parts(self._rows(data)):
            self._backend.write_blocks(tensors, blocks, part)

    def _rows(self, data: NDArray[np.uint8]) -> NDArray[Any]:
        size = self._backend.kv_dtype.itemsize
        return data.reshape(-1, self.block_bytes).view(f"f{size}" if size > 1 else np.uint8)

    def _parts(self, rows: NDArray[Any]) -> Iterator[tuple[list[Tensor], NDArray[Any]]]:
        """Views of [blocks, tensors, elements]."""
        for tensors in self._stored:
            part, rows = np.split(rows, [len(tensors) * tensors[0].shape[1]], axis=1)
            yield tensors, part.reshape(len(part), len(tensors), -1)
