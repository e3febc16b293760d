"""The tensors of the KV pool, their block tables, and whole blocks as bytes."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import LayerCache
from llm_engine.backends.contract import Backend
from llm_engine.execution.inputs import StepInput
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.recurrent_state import StateInput


class KVPool:
    """The KV pool on a device. A block is a page in each tensor of the target and the drafter."""

    def __init__(self, backend: Backend, layout: KVLayout, blocks: int, max_model_len: int) -> None:
        self._backend = backend
        widths = layout.table_lengths(max_model_len)
        self._shape = len(widths), backend.capacity.sequences, max(widths, default=0)
        self._tables: dict[tuple[int, ...], Tensor] = {}  # by their groups' packing
        self.tensors: list[Tensor] = []  # each uint8 [blocks, page]
        self._stored: list[tuple[list[Tensor], set[torch.dtype]]] = []  # what a KV store gets
        self.inputs: list[StepInput] = []
        shared: list[Tensor] = []
        if layout.states is not None and layout.state_spec is not None:
            # One allocation, so that a scan reaches every page from one address.
            memory = backend.zeros(layout.state_depth, blocks, layout.page, dtype=torch.uint8)
            shared = list(memory)
            if layout.states.places:  # a pipeline stage may have none
                self.inputs.append(StateInput(backend, layout.states, layout.state_spec, memory))
        self.caches = self._allocate(layout, blocks, shared[: layout.depth])
        drafter, left = layout.drafter, shared[layout.depth :]
        self.draft_caches = self._allocate(drafter, blocks, left) if drafter else ()
        self.block_bytes = sum(tensor.shape[1] for part, _ in self._stored for tensor in part)

    def map_blocks(self, changes: NDArray[np.int64]) -> None:
        """Write to the block tables. Each row is a group, a slot, an index and a block."""
        groups, slots, indices, blocks = changes.T
        places = (groups * self._shape[1] + slots) * self._shape[2] + indices
        for packing, tables in self._tables.items():
            rows = blocks * np.take(packing, groups) if max(packing) > 1 else blocks
            self._backend.write(tables.view(-1), rows.astype(np.int32), places)

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Copy blocks of keys and values out. Returns which of them are finite."""
        finite = np.ones(len(blocks), np.bool_)
        for tensors, dtypes, part in self._parts(into):
            self._backend.read_blocks(tensors, blocks, part)
            for dtype in dtypes:
                finite &= _are_finite(part.reshape(len(part), -1), dtype)
        return finite

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None:
        """Copy in blocks that `read_blocks` gave."""
        for tensors, _, part in self._parts(data):
            self._backend.write_blocks(tensors, blocks, part)

    def _allocate(
        self, layout: KVLayout, blocks: int, given: list[Tensor]
    ) -> tuple[LayerCache, ...]:
        """Make a layout's caches, in the `given` tensors if there are any."""
        if (packing := tuple(layout.packing)) not in self._tables:
            self._tables[packing] = self._backend.zeros(*self._shape, dtype=torch.int32)
        layout.check()
        tensors = given or layout.allocate(blocks)
        self.tensors += tensors
        caches = layout.views(tensors, self._tables[packing])
        if layout.is_stored:
            self._stored.append((tensors, {cache.blocks.dtype for cache in caches}))
        return caches

    def _parts(
        self, data: NDArray[np.uint8]
    ) -> Iterator[tuple[list[Tensor], set[torch.dtype], NDArray[np.uint8]]]:
        """The target's and the drafter's tensors, types, and bytes as [blocks, tensors, page]."""
        rows = data.reshape(-1, self.block_bytes)
        for tensors, dtypes in self._stored:
            part, rows = np.split(rows, [len(tensors) * tensors[0].shape[1]], axis=1)
            yield tensors, dtypes, part.reshape(len(part), len(tensors), -1)


def _are_finite(rows: NDArray[np.uint8], dtype: torch.dtype) -> NDArray[np.bool_]:
    """Whether each row is finite, as a cache of that type."""
    if dtype == torch.int16:
        return np.asarray(rows.view(np.int16).min(axis=1) > -(2**15))
    if (itemsize := dtype.itemsize) == 1:  # fp8 has no infinity, and one NaN of each sign
        return np.asarray((rows.view(np.int8).max(axis=1) < 127) & (rows.max(axis=1) < 255))
    # As integers, those that are not finite are the greatest of each sign. That is far faster.
    limits = np.array([np.inf, -np.inf], f"f{itemsize}")
    signed, unsigned = f"i{itemsize}", f"u{itemsize}"
    finite: NDArray[np.bool_] = rows.view(signed).max(axis=1) < limits.view(signed)[0]
    finite &= rows.view(unsigned).max(axis=1) < limits.view(unsigned)[1]
    return finite
