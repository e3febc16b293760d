"""Cuts a recording at its pauses, into pieces that fit the model's window."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from llm_proto.speech import SAMPLE_RATE, SAMPLES_PER_TOKEN

Samples = NDArray[np.int16]

FRAME = SAMPLES_PER_TOKEN  # samples; a timestamp counts frames
FRAMES_A_SECOND = SAMPLE_RATE // FRAME

_BAND_EDGES = np.array([100, 400, 800, 1400, 2200, 3400, 5000]) * 2 * FRAME // SAMPLE_RATE  # Hz
_TAPER = np.hanning(2 * FRAME).astype(np.float32)
_FLOOR = 2000.0  # a band's power where only the last bit of the samples changes
_RISE = 8.0  # dB. The level of steady noise varies by less, and that of speech by far more.
# In frames:
_SYLLABLE = 5
_NEARBY = 30  # on each side
_MARGIN = 25  # of silence, that a piece keeps at each end
_PAUSE = 25

_LAST_SHARE = 0.4  # of a window, in which it is cut
_LATER_IS_BETTER = 0.25 / FRAMES_A_SECOND  # dB a frame, since fewer pieces are less work


@dataclass(frozen=True, eq=False)
class Piece:
    """A stretch of a recording, with what is known of each of its frames."""

    start: int  # in frames
    samples: Samples
    levels: NDArray[np.float64]  # in dB
    is_active: NDArray[np.bool_]  # whether it may be speech: it stands out from those nearby

    @classmethod
    def of(cls, start: int, samples: Samples) -> Self:
        windows = sliding_window_view(
            np.pad(samples, (0, max(2 * FRAME - len(samples), 0))), 2 * FRAME
        )
        # At the ends they move inwards, since an edge would sound like a click.
        firsts = np.clip(np.arange(0, len(samples), FRAME) - FRAME // 2, 0, len(windows) - 1)
        spectra = np.fft.rfft(windows[firsts] * _TAPER)
        power = np.square(np.abs(spectra[:, : _BAND_EDGES[-1]]), dtype=np.float64)
        bands = np.add.reduceat(power, _BAND_EDGES[:-1], axis=1).T + _FLOOR  # [bands, frames]
        steady = _decibels(_around(bands, _SYLLABLE // 2).mean(-1))
        rise = steady - _around(steady, _NEARBY).min(-1)
        return cls(start, samples, _decibels(bands).mean(0), rise.max(0) > _RISE)

    @property
    def frames(self) -> int:
        return len(self.levels)

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    def part(self, first: int, end: int) -> Self:
        return replace(
            self,
            start=self.start + first,
            samples=self.samples[first * FRAME : end * FRAME],
            levels=self.levels[first:end],
            is_active=self.is_active[first:end],
        )

    def trimmed(self) -> Self | None:
        """The piece without the silence at its ends, in which the model would invent words."""
        if not len(active := np.flatnonzero(self.is_active)):
            return None
        return self.part(max(int(active[0]) - _MARGIN, 0), int(active[-1]) + 1 + _MARGIN)

    def pause(self, first: int, end: int, slope: float = 0.0) -> int:
        """The frame in the middle of the longest and quietest pause between these two."""
        levels = _around(self.levels, _PAUSE // 2) @ (weights := np.hanning(_PAUSE)) / weights.sum()
        return first + int(np.argmin(levels[first:end] - slope * np.arange(end - first)))

    def halves(self) -> list[Self]:
        """Cut it at a pause near its middle. A half that is silent is left out."""
        cut = self.pause(self.frames // 4, self.frames * 3 // 4)
        both = self.part(0, cut).trimmed(), self.part(cut, self.frames).trimmed()
        return [half for half in both if half is not None]


class Cutter:
    """Reads samples, one window at a time. The cuts depend on the samples alone."""

    def __init__(self, chunks: Iterator[Samples], window: int) -> None:
        """`window` is the most frames of a piece."""
        self.samples_read = 0
        self.has_ended = False
        self._chunks, self._window = chunks, window
        self._start = 0
        self._rest: Samples = np.zeros(0, np.int16)

    def next_piece(self) -> Piece | None:
        """Cut off the next piece. Returns None where it has only passed over silence."""
        size, held = self._window * FRAME, [self._rest]
        while self.samples_read - self._start * FRAME <= size:
            if (chunk := next(self._chunks, None)) is None:
                self.has_ended = True
                break
            held.append(chunk)
            self.samples_read += len(chunk)
        samples = np.concatenate(held)
        window = Piece.of(self._start, samples[:size])
        if (sound := window.trimmed()) is None or self.has_ended:
            piece, cut = sound, window.frames - _MARGIN
        elif sound.start - window.start > _MARGIN:
            piece, cut = None, sound.start - window.start
        else:
            first = int(window.frames * (1 - _LAST_SHARE))
            cut = window.pause(first, window.frames - _PAUSE // 2, _LATER_IS_BETTER)
            piece = window.part(0, cut).trimmed()
        self._start, self._rest = self._start + cut, samples[cut * FRAME :].copy()
        return piece


def _around(values: NDArray[np.float64], reach: int) -> NDArray[np.float64]:
    """A view with one more axis, which has each frame's neighbours."""
    padded = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (reach, reach)], "reflect")
    return sliding_window_view(padded, 2 * reach + 1, axis=-1)


def _decibels(power: NDArray[np.float64]) -> NDArray[np.float64]:
    return 10 * np.log10(power)
