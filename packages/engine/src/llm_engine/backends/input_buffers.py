"""A batch's fixed input buffers, and the captured forward pass that reads them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend, eager

Column = NDArray[np.int64]


class InputBuffers:
    """The fixed buffers of a batch.

    All that the host says about a step is in one of them, and a steady step needs no upload.
    """

    def __init__(self, backend: Backend, tokens: int, entries: int, **rest: Any) -> None:
        """Allocates the buffers. `rest` are further fields of the batch."""

        def ints(size: int) -> Tensor:
            return backend.zeros(size, dtype=torch.int32)

        self._backend = backend
        self._header = ints(2 + 3 * entries + 1)
        self._uploaded = b"", 0
        given = self._header.split([2, entries, entries + 1, entries])
        self.batch = replace(Batch(*given, *map(ints, [tokens] * 3 + [entries])), **rest)

    def fill(self, slots: Column, counts: Column, ends: Column, drafts: int = 0) -> tuple[int, int]:
        """Writes a step, and returns its tokens and entries. The device may add up to `drafts`."""
        header, most, entries = (
            np.zeros(len(self._header), np.int32),
            len(self.batch.slots),
            len(slots),
        )
        header[2:][:entries] = slots
        header[3 + most :][:entries] = starts = np.cumsum(counts)
        header[3 + 2 * most :][:entries] = ends
        header[:2] = sizes = int(starts[-1]), entries
        if (content := (header.tobytes(), drafts)) != self._uploaded:
            self._backend.write(self._header, header)
            self._uploaded = content
        return sizes


class CapturedForward:
    """A forward pass over a batch. It runs op by op until it is captured."""

    def __init__(
        self, backend: Backend, step: Callable[[Batch], tuple[Tensor, ...]], batch: Batch
    ) -> None:
        self.graph = eager(step, batch)
        self._backend = backend
        self._step = step
        self.batch = batch

    def capture(self) -> None:
        self.graph = self._backend.capture(self._step, self.batch)

    def warm_up_sizes(self) -> list[tuple[int, int]]:
        """Returns tokens and entries, from the largest down, that between them use every kernel."""
        tokens, entries = len(self.batch.token_ids), len(self.batch.slots)
        sizes = sorted({min(2**i, tokens) for i in range(tokens.bit_length() + 1)}, reverse=True)
        steps = [(size, min(size, entries)) for size in sizes]
        # The largest comes twice, since a step's outputs outlive the next one.
        return [steps[0], *steps, *([] if self.batch.singles else [(tokens, 1)])]
