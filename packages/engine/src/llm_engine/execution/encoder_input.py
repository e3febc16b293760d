"""An encoder-decoder model's input: encoded once, and kept as cross-attention's KV."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.execution.inputs import StepInput
from llm_engine.layers.cross_attention import CrossAttention
from llm_engine.layers.spans import spans
from llm_engine.models.input_encoder import InputEncoder
from llm_engine.scheduling.output import SchedulerOutput
from llm_proto.errors import InvalidRequest
from llm_proto.media import Media
from llm_proto.request import Request

_Input = tuple[int, Media]  # with the slot whose tables name its blocks


class EncoderInput(StepInput):
    """Runs the encoder on a step's new inputs, and has each layer store its keys and values.

    It comes after the input of adapters, which apply to the encoder too.
    """

    _batch: Batch

    def __init__(
        self, backend: Backend, encoder: InputEncoder, layers: Sequence[CrossAttention]
    ) -> None:
        self._backend, self._encoder, self._layers = backend, encoder, layers
        self._lengths = backend.zeros(backend.capacity.sequences, dtype=torch.int32)
        self.fields = {"encoder_lengths": self._lengths}

    def attach(self, batch: Batch) -> None:
        self._batch = batch

    def warm_up(self) -> None:
        """Until a request comes, every table names one block, and that takes the results."""
        encoder, most = self._encoder, self._encoder.most_tokens
        for tokens in sorted({min(2**i, most) for i in range(most.bit_length() + 1)}, reverse=True):
            self._encode([(0, item := encoder.blank(tokens))], {})
            if item.tokens > tokens:  # it has only one size
                break
            if encoder.takes_several:
                self._encode([(0, encoder.blank(1))] * min(tokens, len(self._lengths)), {})

    def fill(self, plan: SchedulerOutput) -> None:
        if not plan.arrivals:
            return
        items = {new.slot: item for new in plan.arrivals if (item := new.request.encoder_input)}
        lengths = np.array([item.tokens for item in items.values()], np.int32)
        self._backend.write(self._lengths, lengths, np.array(list(items)))
        for inputs in self._passes((slot, items[slot]) for slot in plan.to_encode):
            self._encode(inputs, plan.adapter_places)

    def _passes(self, inputs: Iterable[_Input]) -> list[list[_Input]]:
        """Group short inputs, so that the weights are read once for them all."""
        encoder, passes, room = self._encoder, list[list[_Input]](), 0
        for slot, item in inputs:
            if item.tokens > room or not encoder.takes_several:
                passes.append([])
                room = encoder.most_tokens
            passes[-1].append((slot, item))
            room -= item.tokens
        return passes

    def _encode(self, inputs: list[_Input], adapter_places: Mapping[int, int]) -> None:
        backend, step = self._backend, self._batch
        slots, sizes = np.array([(slot, item.tokens) for slot, item in inputs], np.int32).T
        own = spans(backend, self._encoder.shape, sizes)
        if step.adapters is not None:
            places = [adapter_places.get(slot, -1) for slot, _ in inputs]
            own = replace(own, adapters=backend.upload(np.array(places, np.int32)))
        states = self._encoder(np.concatenate([item.data for _, item in inputs]), own)
        stored = replace(
            own,
            slots=backend.upload(slots),
            token_slots=backend.upload(slots.repeat(sizes)),
            caches=step.caches,
            adapters=step.adapters,
        )
        for layer in self._layers:
            layer.store(states, stored)


def check_encoder_input(encoder: InputEncoder | None, request: Request) -> None:
    """Raise `InvalidRequest` unless the request has just the input that the encoder takes."""
    item = request.encoder_input
    if encoder is None:
        if item is not None:
            raise InvalidRequest(
                "prompt: this is no encoder-decoder model, and takes no encoder input.", "prompt"
            )
    elif item is None or item.modality != encoder.modality:
        raise InvalidRequest(
            f"prompt: this encoder-decoder model needs {encoder.modality} for its encoder.",
            "prompt",
        )
    else:
        encoder.check(item)
