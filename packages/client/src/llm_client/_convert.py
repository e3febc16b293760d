"""The public types to and from protobuf messages."""

import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import betterproto2

from llm_client._errors import InvalidRequest
from llm_client._generated.llm.gateway import v1 as pb
from llm_client._types import Choice, Image, Logprob, Message, Tool, ToolCall, Usage


def encode(build: Callable[[], betterproto2.Message]) -> bytes:
    """Before anything is sent, so that a value of the wrong type fails in one clear way."""
    try:
        return bytes(build())
    except (TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
        raise InvalidRequest(f"The request cannot be encoded: {error}") from None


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


def embed_request(texts: Sequence[str], model: str, **numbers: int | None) -> pb.EmbedRequest:
    if isinstance(texts, str):
        raise TypeError("texts must be a list, even of one")
    given: dict[str, Any] = {
        name: _in_range(name, [value], -(2**63), 2**63)[0]
        for name, value in numbers.items()
        if value is not None
    }
    return pb.EmbedRequest(model=model, input=list(texts), **given)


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
    fields = {name: value for name, value in given.items() if value is not None}
    fields.pop("timeout", None)
    if [] in (fields.get("allowed_token_ids"), fields.get("structured_outputs", {}).get("choice")):
        raise InvalidRequest("An empty list of tokens or choices allows no output.")
    for name, value in fields.items():
        if name in ("stop", "bad_words"):
            fields[name] = [value] if isinstance(value, str) else list(value)
        elif name.endswith("_token_ids"):
            fields[name] = token_ids(name, value)
        elif name == "logit_bias":
            fields[name] = dict(zip(token_ids(name, value), value.values(), strict=True))
        elif name == "structured_outputs":
            kinds: dict[str, Any] = {
                kind: json.dumps(v)
                if isinstance(v, Mapping)
                else list(v)
                if kind == "choice"
                else v
                for kind, v in value.items()
            }
            fields[name] = pb.StructuredOutputs(**kinds)
        elif isinstance(value, int):
            _in_range(name, [value], -(2**63), 2**63)
    return pb.Options(**fields)


def _in_range(name: str, values: Iterable[int], low: int, high: int) -> list[int]:
    """The codec would wrap such a number around without a word."""
    numbers = [int(value) for value in values]
    if numbers and not low <= min(numbers) <= max(numbers) < high:
        raise InvalidRequest(f"{name}: a number is out of range.", name)
    return numbers
