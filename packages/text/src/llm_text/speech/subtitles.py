"""Writes segments as SubRip or WebVTT subtitles."""

import html
from typing import Literal

from llm_text.speech.segments import Segment

SubtitleFormat = Literal["srt", "vtt"]
HEADERS: dict[SubtitleFormat, str] = {"srt": "", "vtt": "WEBVTT\n\n"}


def cue(segment: Segment, form: SubtitleFormat) -> str:
    text = " ".join(segment.text.split())  # an empty line would end the cue
    times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
    if form == "vtt":
        return f"{times}\n{html.escape(text, quote=False)}\n\n"
    return f"{segment.id + 1}\n{times.replace('.', ',')}\n{text.replace('-->', '->')}\n\n"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
