"""Converts the public types to and from protobuf messages."""

import json
import operator
import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import betterproto2

from llm_client._errors import InvalidRequest, ServerError
from llm_client._generated.llm.gateway import v1 as pb
from llm_client._types import Audio, Choice, Image, Logprob, Message, Tool, ToolCall, Usage

M = TypeVar("M", bound=betterproto2.Message)

# Options that travel as metadata. There a proxy can strip them, as it can over HTTP.
_BOUNDS = {"slo_ttft_ms": "x-slo-ttft-ms", "slo_tpot_ms": "x-slo-tpot-ms"}


def encode(build: Callable[[], betterproto2.Message]) -> bytes:
    """Build and encode a request, so that a value of the wrong type fails clearly and early."""
    try:
        return bytes(build())
    except (TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        raise InvalidRequest(f"The request cannot be encoded: {error}") from None


def decode(kind: type[M], data: bytes) -> M:
    try:
        return kind.parse(data)
    except (ValueError, TypeError, EOFError, KeyError, OverflowError, struct.error) as error:
        raise ServerError(f"The gateway's reply is damaged: {error!r}") from None


def headers(given: Mapping[str, Any]) -> dict[str, str]:
    bounds = {name: given[name] for name in _BOUNDS if given.get(name) is not None}
    for name, value in bounds.items():
        if not isinstance(value, Real) or not float(value) > 0:
            message = f"{name}: expected a positive number of milliseconds, got {value!r}."
            raise InvalidRequest(message, name)
    return {_BOUNDS[name]: str(float(value)) for name, value in bounds.items()}


def chat_request(messages: Iterable[Message], given: Mapping[str, Any]) -> pb.ChatRequest:
    rest = dict(given)
    choice, kwargs = rest.pop("tool_choice", ""), rest.pop("chat_template_kwargs", None)
    return pb.ChatRequest(
        model=rest.pop("model", ""),
        messages=list(map(message, messages)),
        tools=list(map(_tool, rest.pop("tools", None) or ())),
        tool_choice="" if isinstance(choice, Tool) else choice,
        tool_name=choice.name if isinstance(choice, Tool) else "",
        parallel_tool_calls=rest.pop("parallel_tool_calls", None),
        continue_final_message=rest.pop("continue_final_message", False),
        chat_template_kwargs=json.dumps(kwargs) if kwargs else "",
        options=_options(rest),
    )


def complete_request(prompt: str | Sequence[int], given: Mapping[str, Any]) -> pb.CompleteRequest:
    rest = dict(given)
    return pb.CompleteRequest(
        model=rest.pop("model", ""),
        prompt=prompt if isinstance(prompt, str) else "",
        prompt_token_ids=[] if isinstance(prompt, str) else token_ids("prompt", prompt),
        options=_options(rest),
    )


def token_ids(name: str, ids: Iterable[int]) -> list[int]:
    return _in_range(name, ids, 0, 2**31)


def message(given: Message) -> pb.Message:
    fields: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    calls = [pb.ToolCall(**vars(call)) for call in fields.pop("tool_calls", ())]
    if not isinstance(fields.get("content", ""), str):
        fields["parts"] = list(map(_part, fields.pop("content")))
    return pb.Message(**fields, tool_calls=calls)


def texts(name: str, given: Iterable[str]) -> list[str]:
    if isinstance(given, str):
        raise TypeError(f"{name} must be a list, even of one")
    return list(given)


def fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set and are fields of a message. Its whole numbers have 64 bits."""
    return {
        name: _in_range(name, [value], -(2**63), 2**63)[0] if type(value) is int else value
        for name, value in given.items()
        if value is not None and name != "timeout"
    }


def score_fields(documents: Iterable[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """What the requests of `rerank` and `score` share."""
    rest = fields(given)
    model, listed = rest.pop("model", ""), texts("documents", documents)
    return {"model": model, "documents": listed, "options": pb.ScoreOptions(**rest)}


def transcribe_request(audio: Audio, given: Mapping[str, Any]) -> pb.TranscribeRequest:
    if isinstance(audio, str | os.PathLike):
        audio = Path(audio).expanduser().read_bytes()
    data = audio if isinstance(audio, bytes | bytearray | memoryview) else audio.read()
    return pb.TranscribeRequest(file=bytes(memoryview(data)), **fields(given))


def choice(got: pb.Choice) -> Choice:
    return Choice(
        got.index,
        got.text,
        got.reasoning,
        got.token_ids,
        [ToolCall(call.id, call.name, call.arguments, call.index) for call in got.tool_calls],
        list(map(_logprob, got.logprobs)),
        got.finish_reason or None,
    )


def usage(got: pb.Usage | None) -> Usage:
    got = got or pb.Usage()
    return Usage(got.prompt_tokens, got.cached_tokens, got.output_tokens)


def _part(part: str | Image) -> pb.Part:
    match part:
        case str():
            return pb.Part(text=part)
        case Image(str(url)):
            return pb.Part(image_url=url)
        case Image(bytes(data)):
            return pb.Part(image=data)
    raise TypeError("a part of a message must be text, or an Image of bytes or of a URL")


def _logprob(got: pb.Logprob) -> Logprob:
    return Logprob(got.token_id, got.token, got.logprob, list(map(_logprob, got.top)))


def _tool(tool: Tool) -> pb.Tool:
    schema = json.dumps(tool.parameters) if tool.parameters else ""
    return pb.Tool(
        name=tool.name, description=tool.description, parameters=schema, strict=tool.strict
    )


def _options(given: Mapping[str, Any]) -> pb.Options:
    own = given.keys() - {"timeout", *_BOUNDS}
    return pb.Options(**{n: _option(n, given[n]) for n in own if given[n] is not None})


def _option(name: str, value: Any) -> Any:
    if name in ("stop", "bad_words"):
        return [value] if isinstance(value, str) else list(value)
    if name == "allowed_token_ids":
        return _not_empty(token_ids(name, value))
    if name == "stop_token_ids":
        return token_ids(name, value)
    if name == "logit_bias":
        ids = [int(key) if isinstance(key, str) else key for key in value]  # as JSON has them
        return dict(zip(token_ids(name, ids), value.values(), strict=True))
    if name == "structured_outputs":
        return pb.StructuredOutputs(**{kind: _constraint(kind, v) for kind, v in value.items()})
    return _in_range(name, [value], -(2**63), 2**63)[0] if isinstance(value, Integral) else value


def _constraint(kind: str, value: Any) -> Any:
    if kind == "choice" and isinstance(value, str):
        raise TypeError("choice must be a list, even of one")
    if kind == "choice":
        return _not_empty(list(value))
    return json.dumps(value) if isinstance(value, Mapping) else value


def _not_empty(allowed: list[Any]) -> list[Any]:
    """Refuse an empty list, which on the wire is the same as no constraint."""
    if not allowed:
        raise InvalidRequest("An empty list of tokens or choices allows no output.")
    return allowed


def _in_range(name: str, values: Iterable[Any], low: int, high: int) -> list[int]:
    """Check and convert integers. betterproto2 would wrap large ones, and takes none of numpy's."""
    numbers = [operator.index(value) for value in values]
    if numbers and not low <= min(numbers) <= max(numbers) < high:
        raise InvalidRequest(f"{name}: a number is out of range.", name)
    return numbers
