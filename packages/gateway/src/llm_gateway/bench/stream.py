"""Reads the server-sent events of one reply into its outcome."""

from typing import Any

import msgspec

from llm_gateway.bench.outcome import Outcome


class BadStream(Exception):
    """Raised when a reply is an error, is malformed or is cut short."""


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class ReportedUsage(msgspec.Struct):
    """The token counts that the server gives, if it does."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class StreamReader:
    """Parses a reply's bytes as they arrive, and notes the time of each chunk."""

    def __init__(self, outcome: Outcome) -> None:
        self.usage = ReportedUsage()
        self._outcome = outcome
        self._pieces: list[str] = []
        self._rest = b""
        self._has_ended = False

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._read(line[5:].strip(), now)

    def finish(self, now: float) -> None:
        self.feed(b"\n", now)
        if not self._has_ended:
            raise BadStream("the stream was cut before its end")
        self._outcome.text = "".join(self._pieces)

    def _read(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self._has_ended = True
            return
        try:
            chunk = _decode(data or b"{}")
        except ValueError as error:
            raise BadStream(f"an event is not a chunk: {error}") from None
        if chunk.error is not None:
            raise BadStream(f"error event: {error_message(data)}")
        if chunk.choices:
            choice = chunk.choices[0]
            if choice.finish_reason in ("abort", "error"):
                raise BadStream(f"the reply ended with {choice.finish_reason}")
            self._has_ended |= bool(choice.finish_reason)
            self._outcome.chunks.append(now)
            self._pieces.append((choice.delta.content if choice.delta else choice.text) or "")
        if chunk.usage:
            self.usage = chunk.usage


def error_message(body: bytes) -> str:
    try:
        content = msgspec.json.decode(body)
    except ValueError:
        content = None
    match content:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
            return text
    return " ".join(body.decode(errors="replace").split())[:200]
