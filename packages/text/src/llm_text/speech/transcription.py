"""Decides what the model must run for one recording, and joins the results. It calls no engine."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from llm_proto.media import Media
from llm_proto.speech import SAMPLE_RATE
from llm_text.choice import ChoiceDecoder, Delta
from llm_text.speech.languages import WITHOUT_SPACES
from llm_text.speech.pieces import Cutter, Piece, Samples
from llm_text.speech.requests import PieceRequests
from llm_text.speech.segments import NO_SPEECH, Hypothesis, Segment
from llm_text.speech.vocabulary import ENGLISH

PIECES_IN_FLIGHT = 16  # of one recording; each holds up to a megabyte

_SHORT_SECONDS = 10.0  # a piece that is no longer is not halved
_SKIPPED_SECONDS = 1.0
_WARMER = 0.2  # for each new attempt at a piece that loops, up to a temperature of 1


@dataclass(eq=False)
class _Work:
    """A piece whose text is not settled."""

    piece: Piece
    audio: Media
    temperature: float
    no_speech_prob: float | None = None  # once it was probed
    language: str | None = None  # the likeliest, by that probe
    first: Hypothesis | None = None  # if that looped
    timestamps: bool = True
    is_running: bool = False


@dataclass(frozen=True)
class Pass:
    """Requests for one piece, to run together: its probe, its text, or both in that order."""

    choices: list[ChoiceDecoder]
    work: _Work
    has_text: bool
    input_tokens: int  # that it adds to usage: the piece counts once, however often it is read


class Transcription:
    """One recording on its way to text.

    Until `is_done`: call `read` while it `wants_audio`, run the passes from `take_passes`, and give
    their replies to `finish`. The result does not depend on the order of those calls.

    Pieces share no sound, and none is prompted with another's text, so they run side by side. One
    in which the model skips speech or loops is halved at a pause, and not resumed from a timestamp,
    which can be a word or two off.
    """

    def __init__(
        self, chunks: Generator[Samples, None, None], requests: PieceRequests, timestamps: bool
    ) -> None:
        """Read the first window. Without `timestamps`, a short recording is one segment."""
        self.segments: list[Segment] = []  # those that are settled, from the start
        self._chunks, self._requests = chunks, requests
        self._cutter = Cutter(chunks, requests.window)
        self._language = requests.language
        self._guess = ENGLISH  # for a recording in which no piece is clearly speech
        self._parts: list[_Work | list[Segment]] = []  # what follows `segments`
        self.read()
        self._timestamps = timestamps or self.duration > _SHORT_SECONDS

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).lstrip()

    @property
    def language(self) -> str:
        """The code of the language that is spoken."""
        return self._language or self._guess

    @property
    def duration(self) -> float:
        """The seconds that have been read."""
        return self._cutter.samples_read / SAMPLE_RATE

    @property
    def is_done(self) -> bool:
        return self._cutter.has_ended and not self._parts

    @property
    def wants_audio(self) -> bool:
        return not self._cutter.has_ended and len(self._open()) < PIECES_IN_FLIGHT

    def read(self) -> None:
        """Decode one more window. It takes some milliseconds, so keep it off an event loop."""
        if (piece := self._cutter.next_piece()) is not None:
            self._parts.append(self._work(piece))

    def close(self) -> None:
        self._chunks.close()

    def take_passes(self) -> list[Pass]:
        """The passes that can start now."""
        passes = []
        for work in self._open():
            language = self._language or work.language
            if not work.is_running:
                work.is_running = True
                choices = self._requests.of(
                    work.piece,
                    work.audio,
                    work.temperature,
                    probes=work.no_speech_prob is None,
                    language=language,
                    timestamps=self._timestamps and work.timestamps,
                )
                tokens = 0 if language is None else len(choices[-1].request.prompt)
                tokens += work.audio.tokens if work.no_speech_prob is None else 0
                passes.append(Pass(choices, work, language is not None, tokens))
            if self._language is None:  # the first piece that is speech decides for the rest
                break
        return passes

    def finish(self, done: Pass, replies: Sequence[Delta]) -> None:
        """Take the whole reply to each of a pass's choices."""
        work, vocabulary = done.work, self._requests.vocabulary
        work.is_running = False
        if work.no_speech_prob is None:
            assert replies[0].prompt_logprobs is not None
            (scores,) = replies[0].prompt_logprobs
            work.no_speech_prob = math.exp(scores.chosen.logprob)
            work.language = vocabulary.likeliest_language(scores.top_ids)
            if self._language is None and work.no_speech_prob <= NO_SPEECH:
                self._language = work.language
        if done.has_text:
            hypothesis = Hypothesis(vocabulary, work.piece, replies[-1], work.temperature)
            place = self._parts.index(work)
            self._parts[place : place + 1] = self._judge(work, hypothesis)
        while self._parts and isinstance(settled := self._parts[0], list):
            self._guess = (work.language if settled else None) or self._guess
            self._append(settled)
            del self._parts[0]

    def _append(self, segments: list[Segment]) -> None:
        """Number a piece's segments, and keep its first word apart from the last one before it."""
        has_spaces = self._requests.translates or self.language not in WITHOUT_SPACES
        for segment in segments:
            text = f" {segment.text.lstrip()}" if has_spaces else segment.text
            self.segments.append(replace(segment, id=len(self.segments), text=text))

    def _judge(self, work: _Work, found: Hypothesis) -> Sequence[_Work | list[Segment]]:
        """What takes a piece's place: its segments, its halves, itself again, or nothing."""
        assert work.no_speech_prob is not None
        if found.is_invented(work.no_speech_prob):
            return []
        is_faulty = (
            found.may_loop or found.is_unfinished or found.skipped_seconds > _SKIPPED_SECONDS
        )
        if is_faulty and work.piece.seconds > _SHORT_SECONDS:
            return [self._work(half) for half in work.piece.halves()]
        if found.is_unfinished and work.timestamps:
            work.timestamps = False  # then it has no way to leave a part out
            return [work]
        if found.loops and work.no_speech_prob > NO_SPEECH:
            return []
        if found.loops or (work.first and found.is_unsure):
            found = work.first = work.first or found
            work.temperature = round(work.temperature + _WARMER, 2)
            if work.temperature <= 1:
                return [work]
        return [found.segments(work.no_speech_prob)]

    def _work(self, piece: Piece) -> _Work:
        return _Work(piece, self._requests.audio(piece), self._requests.temperature)

    def _open(self) -> list[_Work]:
        return [part for part in self._parts if isinstance(part, _Work)]
