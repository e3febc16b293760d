"""Media as an input of the model runner: encoded states in place of their tokens' embeddings."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.execution.inputs import StepInput
from llm_engine.models.media_encoder import MediaEncoder
from llm_engine.scheduling.output import SchedulerOutput
from llm_proto.errors import InvalidRequest
from llm_proto.media import MAX_MEDIA_TOKENS, Media
from llm_proto.request import Request


class MediaInput(StepInput):
    """Runs the encoders, and keeps their results until the scheduler drops them."""

    def __init__(
        self,
        backend: Backend,
        encoders: Mapping[str, MediaEncoder],
        hidden_size: int,
        cache_tokens: int,
        max_model_len: int,
    ) -> None:
        self._backend, self._encoders, tokens = backend, encoders, backend.capacity.tokens
        self._cache: dict[bytes, Tensor] = {}
        self._cache_tokens, self._most_tokens = cache_tokens, min(max_model_len, MAX_MEDIA_TOKENS)
        self._is_blank = True
        self._states = backend.zeros(tokens, hidden_size, dtype=backend.activation_dtype)
        self._rows = backend.upload(np.full(tokens, -1, np.int32))
        self.fields = {"image_states": self._states, "image_rows": self._rows}

    def warm_up(self) -> None:
        states = self._states
        # The cache may also have the items of a step, which can reach far beyond it.
        full = self._backend.zeros(
            self._cache_tokens + 2 * self._most_tokens, states.shape[1], dtype=states.dtype
        )
        for encoder in self._encoders.values():
            for data in encoder.warm_up_inputs(self._most_tokens):
                self._backend.put(states[:1], encoder(data)[:1])
        del full

    def fill(self, plan: SchedulerOutput) -> None:
        if self._is_blank and not plan.media_chunks:
            return
        self._is_blank = not plan.media_chunks
        for digest in plan.dropped_media:
            self._cache.pop(digest, None)
        rows = np.full(len(self._rows), -1, np.int32)
        for row, start, end, media in plan.media_chunks:
            for item in media:
                if (begin := max(start, item.position)) < (stop := min(end, item.end)):
                    own = slice(row + begin - start, row + stop - start)
                    states = self._encoded(item)[begin - item.position : stop - item.position]
                    self._backend.put(self._states[own], states)
                    rows[own] = np.arange(own.start, own.stop)
        self._backend.write(self._rows, rows)

    def _encoded(self, item: Media) -> Tensor:
        if item.digest not in self._cache:
            self._cache[item.digest] = self._encoders[item.modality](item.data)
        return self._cache[item.digest]


def check_media(encoders: Mapping[str, MediaEncoder], request: Request) -> None:
    """Raise `InvalidRequest` unless each item has an encoder, and its own place in the prompt."""
    end = 0
    for item in request.media:
        if item.modality not in encoders:
            raise InvalidRequest(
                f"prompt: this model takes no {item.modality[:40]} input.", "prompt"
            )
        encoders[item.modality].check(item)
        if not 0 < item.tokens <= MAX_MEDIA_TOKENS:
            raise InvalidRequest(
                f"prompt: an item of media must have 1 to {MAX_MEDIA_TOKENS:,} tokens, not "
                f"{item.tokens:,}.",
                "prompt",
            )
        if item.position < end or (end := item.end) > len(request.prompt):
            raise InvalidRequest("prompt: its media overlap, or lie outside it.", "prompt")
