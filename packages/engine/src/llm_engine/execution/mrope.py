"""Multimodal rotary positions (M-RoPE) as an input of the model runner."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from llm_engine.backends.contract import Backend
from llm_engine.execution.inputs import StepInput
from llm_engine.models.media_encoder import MediaEncoder
from llm_engine.scheduling.output import SchedulerOutput
from llm_proto.media import Media


class MRopeInput(StepInput):
    """Places the tokens of media that have a grid along three axes, for `Backend.angles`."""

    def __init__(self, backend: Backend, encoders: Mapping[str, MediaEncoder]) -> None:
        self._backend, self._encoders, (slots, tokens) = backend, encoders, backend.capacity
        self._is_blank = True
        self.fields = {
            "shifts": backend.zeros(slots, dtype=torch.int32),
            "offsets": backend.zeros(tokens, 3, dtype=torch.int32),
        }

    def fill(self, plan: SchedulerOutput) -> None:
        if plan.arrivals:
            shifts = [sum(map(self._shift, new.request.media)) for new in plan.arrivals]
            slots = np.array([new.slot for new in plan.arrivals])
            self._backend.write(self.fields["shifts"], np.array(shifts, np.int32), slots)
        if self._is_blank and not plan.media_chunks:
            return
        self._is_blank = not plan.media_chunks
        offsets = np.zeros(self.fields["offsets"].shape, np.int32)
        for row, start, end, media in plan.media_chunks:
            offsets[row : row + end - start] = self._offsets(media, np.arange(start, end))
        self._backend.write(self.fields["offsets"], offsets)

    def _shift(self, item: Media) -> int:
        """How far the item moves later tokens: it takes only the places of its longer side."""
        encoder = self._encoders[item.modality]
        return max(encoder.grid(item)) - item.tokens if encoder.has_grid else 0

    def _offsets(self, media: Sequence[Media], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The tokens' offsets in time, down and across, from where later text would put them."""
        offsets = np.full((len(positions), 3), -sum(map(self._shift, media)))
        for item in media:
            if (encoder := self._encoders[item.modality]).has_grid:
                offsets[positions >= item.end] += self._shift(item)
                inside = (positions >= item.position) & (positions < item.end)
                number = positions[inside] - item.position
                places = 0 * number, *np.divmod(number, encoder.grid(item)[1])
                offsets[inside] += np.stack(places, axis=1) - number[:, None]
        return offsets
