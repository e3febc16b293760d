"""The requests of the routes that answer whole: embeddings, scores, classes and transcripts."""

import json
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp
import msgspec

from llm_gateway.bench.outcome import Outcome
from llm_gateway.bench.stream import BadStream
from llm_gateway.bench.workloads import BenchTurn

Json = dict[str, Any]


class TaskRoute(NamedTuple):
    """How a benchmark asks for one task."""

    task: str  # as a model's card names it
    endpoint: str  # by default
    endings: tuple[str, ...]  # of any endpoint that is for it
    fields: Callable[[BenchTurn], Json]
    results: str  # the key that a good reply has


def _inputs(turn: BenchTurn) -> Json:
    return {"input": [turn.text, *turn.more]}


def _pairs(query: str) -> Callable[[BenchTurn], Json]:
    """The query is the first words of the first document."""
    return lambda turn: {query: turn.text[:40], "documents": [turn.text, *turn.more]}


# By --backend, with vLLM's names where it has them.
TASK_ROUTES = {
    "openai-embeddings": TaskRoute("embed", "/v1/embeddings", ("embeddings",), _inputs, "data"),
    "vllm-rerank": TaskRoute("score", "/v1/rerank", ("rerank",), _pairs("query"), "results"),
    "vllm-score": TaskRoute("score", "/v1/score", ("score",), _pairs("queries"), "data"),
    "vllm-classify": TaskRoute("classify", "/classify", ("classify",), _inputs, "data"),
    "openai-audio": TaskRoute(
        "transcribe",
        "/v1/audio/transcriptions",
        ("transcriptions", "translations"),
        # A recording that comes again would otherwise find its encoder's result in the cache.
        lambda turn: {"cache_salt": secrets.token_hex(8)},
        "text",
    ),
}


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    seconds: float = 0


class _Reply(msgspec.Struct):
    data: list[msgspec.Raw] | None = None
    results: list[msgspec.Raw] | None = None
    text: str | None = None
    usage: _Usage | None = None


def as_form(fields: Json, recording: bytes) -> aiohttp.FormData:
    form = aiohttp.FormData()
    for name, value in fields.items():
        form.add_field(name, value if isinstance(value, str) else json.dumps(value))
    form.add_field("file", recording, filename="recording")
    return form


def read_reply(route: TaskRoute, body: bytes, turn: BenchTurn, outcome: Outcome) -> None:
    try:
        reply = msgspec.json.decode(body, type=_Reply)
    except ValueError as error:
        raise BadStream(f"the reply is not one of this route: {error}") from None
    if getattr(reply, route.results) is None:
        raise BadStream(f"the reply has no {route.results}")
    usage, inputs = reply.usage or _Usage(), 1 + len(turn.more)
    outcome.text, outcome.audio_seconds = reply.text or "", usage.seconds
    outcome.input_tokens = usage.prompt_tokens or turn.input_len * inputs
    outcome.inputs = 0 if turn.recording else inputs
