"""Real speech from Debian's pocketsphinx-testdata, and recordings that are made of it."""

import difflib
import functools
import io
import re
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from tests.families.speech import librivox

WHISPER = "openai/whisper-tiny"
RATE = 16_000


class Clip(NamedTuple):
    path: Path
    samples: np.ndarray
    text: str


@functools.cache
def clips():
    """Five sentences of 3 to 7 seconds, with their words."""
    found = []
    for path, samples in librivox().items():
        (text,) = re.findall(
            rf"<s> (.*) </s> \({path.stem}", path.with_name("transcription").read_text()
        )
        found.append(Clip(path, samples, text.replace(" a amiable", " amiable")))  # a false start
    return found


def noise(seconds, level, slope=0.0, seed=0):
    """Steady noise of this deviation: white, or with a `slope` of 0.5 pink and of 1 brown."""
    spectrum = np.fft.rfft(np.random.default_rng(seed).normal(size=int(seconds * RATE) // 2 * 2))
    samples = np.fft.irfft(spectrum / np.maximum(np.arange(len(spectrum)), 20 * seconds) ** slope)
    return (samples * level / samples.std()).astype(np.int16)


def talk(seconds, pauses=(0.0, 0.1, 0.3, 0.6, 1.0, 2.0, 5.0), seed=0):
    """The clips in shuffled rounds, with pauses. Returns the samples, and each clip's start."""
    rng, parts, said, length = np.random.default_rng(seed), [], [], 0
    while length < seconds * RATE:
        for index in rng.permutation(len(clips())):
            said.append((length / RATE, clip := clips()[index]))
            parts.append(clip.samples)
            if pause := rng.choice(pauses):
                parts.append(noise(pause, 20, 0.5, length))
            length = sum(map(len, parts))
    return np.concatenate(parts), said


def recorded(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", **how):
    """Samples as a file. With `video`, they begin so many seconds after its first picture."""
    file, video, path = io.BytesIO(), how.pop("video", None), how.pop("path", None)
    with av.open(str(path) if path else file, "w", container, options=how) as output:
        pictures = None if video is None else output.add_stream("mpeg4", 5, width=32, height=32)
        track = output.add_stream(codec, rate, layout=layout) if len(samples) else None
        for second in range(10 if pictures else 0):
            picture = av.VideoFrame.from_ndarray(np.full((32, 32, 3), second, np.uint8))
            output.mux(pictures.encode(picture))
        for start in range(0, len(samples), RATE):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + RATE], "s16", "mono")
            frame.sample_rate, frame.pts = RATE, start + int((video or 0) * RATE)
            output.mux(track.encode(frame))
        for stream in output.streams:
            output.mux(stream.encode(None))
    return path.read_bytes() if path else file.getvalue()


def words(text):
    return re.findall(r"[a-z']+", text.lower().replace("mr.", "mister"))


def lost_and_added(truth, heard):
    """The runs of words that are missing from a text, and those that are too many.

    A word that is misheard, perhaps as two, is neither.
    """
    lost, added = [], []
    matcher = difflib.SequenceMatcher(None, truth := words(truth), heard := words(heard), False)
    for kind, a, b, c, d in matcher.get_opcodes():
        spare = (d - c) - (b - a)
        if kind == "delete" or spare < -2:
            lost.append(" ".join(truth[a:b]))
        elif kind == "insert" or spare > 2:
            added.append(" ".join(heard[c:d]))
    return lost, added
