"""Multimodal rotary positions (M-RoPE): each frequency turns by time, by row or by column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_proto.errors import SetupError

_MISFIT = "This config.json is not supported: mrope_section does not fit a head."


class MRope:
    """Gives a batch the rotary angles of its tokens' places along three axes."""

    def __init__(self, backend: Backend, rotary: Tensor, axes: NDArray[np.int32]) -> None:
        """`axes` has the axis of each frequency."""
        self._backend, self._rotary = backend, rotary
        self._axes = backend.upload(np.tile(axes, 2))

    @classmethod
    def in_runs(cls, backend: Backend, rotary: Tensor, sections: Sequence[int]) -> Self:
        """Each axis has one run of so many frequencies."""
        if len(sections) != 3 or 2 * sum(sections) != rotary.shape[1]:
            raise SetupError(_MISFIT)
        return cls(backend, rotary, np.arange(3, dtype=np.int32).repeat(sections))

    @classmethod
    def interleaved(cls, backend: Backend, rotary: Tensor, sections: Sequence[int]) -> Self:
        """The axes take turns until rows and columns have their sections. Time has the rest."""
        if len(sections) != 3:
            raise SetupError(_MISFIT)
        axes = np.zeros(rotary.shape[1] // 2, np.int32)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return cls(backend, rotary, axes)

    def __call__(self, batch: Batch) -> Batch:
        if batch.offsets is None:
            return batch
        return replace(batch, angles=self._backend.angles(self._rotary, self._axes, batch))
