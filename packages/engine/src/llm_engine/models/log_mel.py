"""The log-mel spectrogram that Whisper's encoder reads."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from llm_proto.speech import SAMPLE_RATE

FRAME = 400  # samples
HOP = 160  # samples from one frame to the next
_LEAST_POWER = 1e-10
_RANGE = 8  # powers of ten below the loudest value
# Slaney's mel scale is linear up to its knee, and logarithmic from there.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


class LogMel:
    """Turns samples into a fixed number of frames, as if silence followed them.

    It uses float64 and no BLAS, so that its float32 results do not depend on threads.
    """

    def __init__(self, bands: int, frames: int) -> None:
        self.frames = frames
        self._window = np.hanning(FRAME + 1)[:-1]
        top = _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP
        mels = np.linspace(0, top, bands + 2)
        ratios = np.exp(_LOG_STEP * (mels - _KNEE_MELS))
        edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, ratios)
        hertz = np.fft.rfftfreq(FRAME, 1 / SAMPLE_RATE)
        self._filters = []  # triangles of equal area: each one's bins, and their weights
        for low, middle, high in sliding_window_view(edges, 3):
            weights = np.interp(hertz, [low, middle, high], [0, 2 / (high - low), 0])
            self._filters.append((np.flatnonzero(weights), weights[weights > 0, None]))

    def __call__(self, samples: NDArray[Any]) -> NDArray[np.float32]:
        """Returns [frames, bands], but only up to the first frame that all later ones equal."""
        count = min((len(samples) + FRAME // 2) // HOP + 2, self.frames)
        sound = np.zeros(min(count * HOP + FRAME, self.frames * HOP))
        sound[: len(samples)] = samples / 2**15 if samples.dtype == np.int16 else samples
        frames = sliding_window_view(np.pad(sound, FRAME // 2, "reflect"), FRAME)[::HOP][:count]
        spectrum = np.fft.rfft(frames * self._window)
        power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
        bands = np.stack([(power[bins] * weights).sum(0) for bins, weights in self._filters], 1)
        logs = np.log10(np.maximum(bands, _LEAST_POWER))
        return np.asarray(np.maximum(logs, logs.max() - _RANGE) / 4 + 1, np.float32)
