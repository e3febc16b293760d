"""Reads what the model wrote for one piece: its segments, and the signs that it went wrong."""

import math
import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llm_proto.speech import SAMPLE_RATE
from llm_text.choice import Delta
from llm_text.speech.pieces import FRAME, FRAMES_A_SECOND, Piece
from llm_text.speech.vocabulary import SpeechVocabulary

# The first three are Whisper's own thresholds.
NO_SPEECH = 0.6  # a probability
_REPETITIVE = 2.4  # a compression ratio
_UNSURE = -1.0  # a mean logprob
_FASTEST_SPEECH = 8  # tokens a second, of text that repeats itself
_TIMESTAMP_ERROR = FRAMES_A_SECOND // 2
_LOOP_TURNS = 3
_FEW_TOKENS = 12


@dataclass(frozen=True)
class Segment:
    """A phrase with its times in seconds, in OpenAI's fields. The last four are its piece's."""

    id: int
    seek: int  # where its piece begins, in hundredths of a second
    start: float
    end: float
    text: str  # with the space that parts it from the one before
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class _Span(NamedTuple):
    first: int  # in frames of the piece
    end: int
    tokens: list[int]


class Hypothesis:
    """One attempt at the text of a piece."""

    def __init__(
        self, vocabulary: SpeechVocabulary, piece: Piece, reply: Delta, temperature: float
    ) -> None:
        self._vocabulary, self._piece, self._temperature = vocabulary, piece, temperature
        self._tokens = reply.token_ids
        self._is_cut_off = reply.finish_reason == "length"
        self._avg_logprob = float(np.mean([entry.chosen.logprob for entry in reply.logprobs]))
        text = vocabulary.text(self._tokens).strip().encode()
        self._compression_ratio = len(text) / len(zlib.compress(text))

    @property
    def is_unsure(self) -> bool:
        return self._avg_logprob < _UNSURE

    def is_invented(self, no_speech_prob: float) -> bool:
        """Whether the model has made words of a sound that is no speech.

        Whisper's rule is that it also doubts them. But of noise it often makes a stock phrase, such
        as "Thank you.", with some confidence. So a few words must be likelier than none.
        """
        if no_speech_prob <= NO_SPEECH:
            return False
        is_brief = len(self._tokens) <= _FEW_TOKENS
        return self.is_unsure or (is_brief and math.exp(self._avg_logprob) < no_speech_prob)

    @property
    def may_loop(self) -> bool:
        return self._is_cut_off or self._compression_ratio > _REPETITIVE

    @property
    def loops(self) -> bool:
        """Whether it repeats more than a speaker could have."""
        is_too_fast = len(self._tokens) > _FASTEST_SPEECH * self._piece.seconds
        return self._is_cut_off or (self.may_loop and is_too_fast)

    @property
    def is_unfinished(self) -> bool:
        """Whether it leaves its last segment to a next window, though there is sound in it."""
        frames = [token - self._vocabulary.first_timestamp for token in self._tokens[-3:-1]]
        has_opened = len(frames) == 2 and min(frames) >= 0
        return has_opened and bool(self._piece.is_active[frames[0] :].any())

    @property
    def skipped_seconds(self) -> float:
        """How much of the sound that may be speech is in no segment."""
        left = self._piece.is_active.copy()
        for first, end, _ in self._spans(self._tokens):
            left[max(first - _TIMESTAMP_ERROR, 0) : end + _TIMESTAMP_ERROR] = False
        return int(left.sum()) / FRAMES_A_SECOND

    def segments(self, no_speech_prob: float) -> list[Segment]:
        """Its segments, not yet numbered. A loop is cut off after its first turn."""
        piece, tokens = self._piece, self._tokens
        if self.loops:
            tokens = _before_loop(tokens, self._vocabulary.end)

        def seconds(frame: int) -> float:
            sample = piece.start * FRAME + min(frame * FRAME, len(piece.samples))
            return sample * 100 // SAMPLE_RATE / 100

        return [
            Segment(
                0,
                piece.start * 100 // FRAMES_A_SECOND,
                seconds(span.first),
                seconds(span.end),
                text,
                span.tokens,
                self._temperature,
                self._avg_logprob,
                self._compression_ratio,
                no_speech_prob,
            )
            for span in self._spans(tokens)
            if (text := self._vocabulary.text(span.tokens).rstrip())
        ]

    def _spans(self, tokens: list[int]) -> list[_Span]:
        """The runs of text between timestamps. One that is left open goes to the piece's end."""
        spans: list[_Span] = []
        first, text = 0, []
        for token in tokens:
            if token < self._vocabulary.end:
                text.append(token)
            elif (frame := token - self._vocabulary.first_timestamp) >= 0:
                spans += [_Span(first, frame, text)] if text else []
                first, text = frame, []
        return [*spans, _Span(first, self._piece.frames, text)] if text else spans


def _before_loop(tokens: list[int], end_of_text: int) -> list[int]:
    """The tokens up to the second turn of the longest run in which the text repeats itself."""
    places = [i for i, token in enumerate(tokens) if token < end_of_text]
    text = np.array(tokens)[places]
    longest, cut = 0, len(tokens)
    for period in range(1, len(text) // _LOOP_TURNS + 1):
        repeats = np.concatenate([[False], text[period:] == text[:-period], [False]])
        for first, end in np.flatnonzero(np.diff(repeats)).reshape(-1, 2).tolist():
            if end - first > max(longest, (_LOOP_TURNS - 1) * period - 1):
                longest, cut = end - first, places[first + period]
    return tokens[:cut]
