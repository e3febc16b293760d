"""Images as an input of the runner: their encoded states, and their rotary places."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.execution.inputs import StepInput
from llm_engine.models.base import ImageEncoder
from llm_engine.scheduling.output import SchedulerOutput
from llm_proto.errors import InvalidRequest
from llm_proto.media import MAX_IMAGE_TOKENS, Image
from llm_proto.request import Request


class ImageInput(StepInput):
    def __init__(
        self,
        backend: Backend,
        encoder: ImageEncoder,
        size: int,
        cache_tokens: int,
        longest: int,
        encodes: bool = True,
    ) -> None:
        """`size` is the hidden size, and `longest` the longest sequence.

        The later stages of a pipeline encode nothing, and need only the images' rotary places.
        """
        self._encodes = encodes
        self._backend, self._encoder, (slots, tokens) = backend, encoder, backend.capacity
        self._cache: dict[bytes, Tensor] = {}  # the scheduler says what to drop
        self._cache_tokens, self._most_tokens = cache_tokens, min(longest, MAX_IMAGE_TOKENS)
        self._is_blank = True
        self.fields = {
            "image_states": backend.zeros(tokens, size, dtype=backend.activation_dtype),
            "image_rows": backend.upload(np.full(tokens, -1, np.int32)),
        }
        if encoder.has_grid:
            self.fields["shifts"] = backend.zeros(slots, dtype=torch.int32)
            self.fields["offsets"] = backend.zeros(tokens, 3, dtype=torch.int32)

    def warm_up(self) -> None:
        if not self._encodes:
            return
        encoder, states = self._encoder, self.fields["image_states"]
        # The cache may also have the images of a step, which can reach far beyond it.
        full = self._backend.zeros(
            self._cache_tokens + 2 * self._most_tokens, states.shape[1], dtype=states.dtype
        )
        token = encoder.patch * encoder.merge
        counts = [min(2**i, self._most_tokens) for i in range(self._most_tokens.bit_length() + 1)]
        sizes = [
            (-(-n // 64) * token, min(n, 64) * token) for n in sorted(set(counts), reverse=True)
        ]
        for size in [(encoder.side, encoder.side)] if encoder.side else sizes:
            self._backend.put(states[:1], encoder(np.zeros((*size, 3), np.uint8))[:1])
        del full

    def fill(self, plan: SchedulerOutput) -> None:
        backend, fields = self._backend, self.fields
        if self._encoder.has_grid and plan.arrivals:
            shifts = [self._shift(arrival.request.images) for arrival in plan.arrivals]
            slots = np.array([arrival.slot for arrival in plan.arrivals])
            backend.write(fields["shifts"], np.array(shifts, np.int32), slots)
        if self._is_blank and not plan.image_chunks:
            return
        self._is_blank = not plan.image_chunks
        for digest in plan.dropped_images:
            self._cache.pop(digest, None)
        rows = np.full(len(fields["image_rows"]), -1, np.int32)
        offsets = np.zeros((len(rows), 3), np.int32)
        for row, start, end, images in plan.image_chunks:
            for image in images if self._encodes else ():
                if (begin := max(start, image.position)) < (stop := min(end, image.end)):
                    own = slice(row + begin - start, row + stop - start)
                    states = self._encoded(image)[begin - image.position : stop - image.position]
                    backend.put(fields["image_states"][own], states)
                    rows[own] = np.arange(own.start, own.stop)
            if self._encoder.has_grid:
                offsets[row : row + end - start] = self._offsets(images, np.arange(start, end))
        backend.write(fields["image_rows"], rows)
        if self._encoder.has_grid:
            backend.write(fields["offsets"], offsets)

    def _encoded(self, image: Image) -> Tensor:
        if image.digest not in self._cache:
            self._cache[image.digest] = self._encoder(image.pixels)
        return self._cache[image.digest]

    def _shift(self, images: Sequence[Image]) -> int:
        """An image takes up only as many places as its longer side has tokens."""
        return sum(max(_grid(self._encoder, image)) - image.tokens for image in images)

    def _offsets(self, images: Sequence[Image], positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """In time, down and across: from where the text after the last image would put them."""
        offsets = np.full((len(positions), 3), -self._shift(images))
        for image in images:
            offsets[positions >= image.end] += self._shift([image])
            inside = (positions >= image.position) & (positions < image.end)
            number = positions[inside] - image.position
            places = 0 * number, *np.divmod(number, _grid(self._encoder, image)[1])
            offsets[inside] += np.stack(places, axis=1) - number[:, None]
        return offsets


def check_images(encoder: ImageEncoder | None, request: Request) -> None:
    end = 0
    for image in request.images:
        if encoder is None:
            raise InvalidRequest("prompt: this model takes no images.", "prompt")
        (height, width, _), (down, across) = image.pixels.shape, _grid(encoder, image)
        token = encoder.patch * encoder.merge
        fits = (height, width) == (encoder.side or down * token, encoder.side or across * token)
        if not (fits and 0 < down * across == image.tokens <= MAX_IMAGE_TOKENS):
            raise InvalidRequest(
                f"prompt: the model cannot make {image.tokens:,} tokens of {width:,} by {height:,} "
                "pixels. Check --mm-processor-kwargs.",
                "prompt",
            )
        if image.position < end or (end := image.end) > len(request.prompt):
            raise InvalidRequest("prompt: its images overlap, or lie outside it.", "prompt")


def _grid(encoder: ImageEncoder, image: Image) -> tuple[int, int]:
    token = encoder.patch * encoder.merge
    return image.pixels.shape[0] // token, image.pixels.shape[1] // token
