"""Whisper's encoder: from samples, through a spectrogram and two convolutions, to its stack."""

from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.backends.parameters import Activation
from llm_engine.layers.basic import Linear
from llm_engine.layers.decoder import Decoder
from llm_engine.models.input_encoder import InputEncoder
from llm_engine.models.log_mel import HOP, LogMel
from llm_engine.models.vision import activations, side_by_side
from llm_engine.models.weights import Weights
from llm_proto.errors import InvalidRequest
from llm_proto.media import Media
from llm_proto.speech import AUDIO, SAMPLES_PER_TOKEN, speech_input

_TAPS = 3


class Convolution:
    """A convolution over time and its GELU, as a linear layer of each window of three frames.

    A signal is its distinct rows, of which the first is zeros, and the row of each frame. So the
    silence after a short clip takes one row.
    """

    def __init__(self, weights: Weights, inputs: int, outputs: int, stride: int) -> None:
        kernel = weights.read("weight", outputs, inputs, _TAPS).transpose(1, 2).flatten(1)
        bias = weights.read("bias", outputs)
        self._layer, self._stride = Linear(weights.backend, kernel, bias, Activation.GELU), stride

    def __call__(self, x: Tensor, rows: NDArray[np.int32]) -> tuple[Tensor, NDArray[np.int32]]:
        backend = self._layer.backend
        windows = sliding_window_view(np.pad(rows, 1), _TAPS)[:: self._stride]
        windows = np.pad(windows, ((1, 0), (0, 0)))
        is_new = np.asarray(np.diff(windows, axis=0, prepend=-1).any(axis=1))
        y = self._layer(side_by_side(backend, x, windows[is_new]))
        backend.put(y, activations(backend, np.zeros((1, y.shape[1]), np.float32)))
        return y, is_new[1:].cumsum(dtype=np.int32)


class SpeechEncoder(InputEncoder):
    """Encodes a window of sound. It always has all of its tokens, however short the sound is."""

    modality: ClassVar[str] = AUDIO

    def __init__(
        self, weights: Weights, stack: Decoder, shape: AttentionShape, bands: int, tokens: int
    ) -> None:
        self.shape, self.most_tokens = shape, tokens
        self._backend, self._stack, size = weights.backend, stack, len(stack.final_norm.norm.weight)
        stride = SAMPLES_PER_TOKEN // HOP
        self._log_mel = LogMel(bands, tokens * stride)
        self._convolutions = (
            Convolution(weights / "conv1", bands, size, 1),
            Convolution(weights / "conv2", size, size, stride),
        )
        self._positions = weights.on_device(weights.read("embed_positions.weight", tokens, size))

    def __call__(self, data: NDArray[Any], batch: Batch, /) -> Tensor:
        backend, frames = self._backend, self._log_mel.frames
        features = self._log_mel(data)
        if backend.device_memory:  # it has been warmed up for one size
            features = np.pad(features, ((0, frames - len(features)), (0, 0)), "edge")
        x = activations(backend, np.pad(features, ((1, 0), (0, 0))))
        rows = np.arange(1, frames + 1, dtype=np.int32).clip(max=len(features))
        for convolution in self._convolutions:
            x, rows = convolution(x, rows)
        residual = backend.join([self._positions], is_residual=True)
        return self._stack(residual, backend.gather(x, backend.upload(rows)), batch)

    def check(self, item: Media) -> None:
        data, most = item.data, self.most_tokens * SAMPLES_PER_TOKEN
        if data.ndim != 1 or data.dtype not in (np.int16, np.float32):
            raise InvalidRequest("audio: it must be mono samples, as int16 or float32.", "audio")
        if not 0 < len(data) <= most or item.tokens != self.most_tokens:
            raise InvalidRequest(
                f"audio: a piece has {len(data):,} samples for {item.tokens:,} tokens, but this "
                f"model takes 1 to {most:,} for {self.most_tokens:,}.",
                "audio",
            )
        if not np.isfinite(data).all():
            raise InvalidRequest("audio: it has samples that are not finite.", "audio")

    def blank(self, tokens: int) -> Media:
        samples = np.zeros(self.most_tokens * SAMPLES_PER_TOKEN, np.int16)
        return speech_input(samples, self.most_tokens)
