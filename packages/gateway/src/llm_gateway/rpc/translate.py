"""Translates gRPC requests to the bodies of HTTP requests, and deltas to gRPC replies."""

from collections.abc import Iterable

import msgspec
from google.protobuf.message import Message

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.blocks import tool_call
from llm_gateway.generation.generation import Usage
from llm_gateway.rpc.generated import gateway_pb2 as pb
from llm_proto.errors import InvalidRequest
from llm_proto.validation.nesting import check_nesting
from llm_text import Candidate, Delta


def chat_body(request: pb.ChatRequest) -> Json:
    body = _given(request) | _given(request.options)
    body["messages"] = messages(request.messages)
    body["tools"] = [
        {"function": _given(tool) | {"parameters": _json("tools", tool.parameters)}}
        for tool in request.tools
    ]
    body["chat_template_kwargs"] = _json("chat_template_kwargs", request.chat_template_kwargs)
    if request.tool_name:
        body["tool_choice"] = {"function": {"name": request.tool_name}}
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return body


def completion_body(request: pb.CompleteRequest) -> Json:
    if request.prompt and request.prompt_token_ids:
        raise InvalidRequest("prompt: give it or prompt_token_ids, not both.", "prompt")
    prompt = request.prompt or list(request.prompt_token_ids)
    return _given(request.options) | {"model": request.model, "prompt": prompt}


def tokenize_body(request: pb.TokenizeRequest) -> Json:
    content = (
        {"messages": messages(request.messages)} if request.messages else {"prompt": request.prompt}
    )
    return _given(request) | content


def messages(given: Iterable[pb.Message]) -> list[Json]:
    return [
        _given(message)
        | {
            "content": _content(message),
            "parts": None,
            "tool_calls": [tool_call(c.id, c.name, c.arguments) for c in message.tool_calls],
        }
        for message in given
    ]


def input_body(request: pb.EmbedRequest | pb.ClassifyRequest) -> Json:
    return _given(request) | {"input": list(request.input)}


def rerank_body(request: pb.RerankRequest) -> Json:
    return {"query": "", "documents": []} | _given(request) | _given(request.options)


def score_body(request: pb.ScoreRequest) -> Json:
    return {"queries": [], "documents": []} | _given(request) | _given(request.options)


def transcription_body(request: pb.TranscribeRequest) -> Json:
    form = "verbose_json" if request.timestamps else "json"
    return {"file": b"", "response_format": form} | _given(request)


def _content(message: pb.Message) -> str | list[Json]:
    if message.parts and message.content:
        raise InvalidRequest("messages: give content or parts, not both.", "messages")
    parts = [
        {"type": "image_url", "image_url": part.image_url or part.image}
        if part.WhichOneof("kind") in ("image", "image_url")
        else {"type": "text", "text": part.text}
        for part in message.parts
    ]
    return parts or message.content


def choice(delta: Delta) -> pb.Choice:
    return pb.Choice(
        index=delta.index,
        text=delta.text,
        token_ids=delta.token_ids,
        finish_reason=delta.finish_reason,
        reasoning=delta.reasoning,
        tool_calls=[
            pb.ToolCall(id=call.id, name=call.name, arguments=call.arguments, index=call.index)
            for call in delta.calls
        ],
        logprobs=[_logprob(entry.chosen, entry.top) for entry in delta.logprobs],
    )


def usage(counts: Usage) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=counts.prompt_tokens,
        cached_tokens=counts.cached_tokens,
        output_tokens=counts.output_tokens,
    )


def _logprob(own: Candidate, top: Iterable[Candidate] = ()) -> pb.Logprob:
    others = list(map(_logprob, top))
    return pb.Logprob(token_id=own.token_id, token=own.data, logprob=own.logprob, top=others)


def _given(message: Message) -> Json:
    """Return the fields that are set, as JSON values."""
    fields: Json = {}
    for field, value in message.ListFields():
        if field.is_repeated:
            fields[field.name] = dict(value) if hasattr(value, "keys") else list(value)
        else:
            fields[field.name] = _given(value) if isinstance(value, Message) else value
    return fields


def _json(field: str, text: str) -> Json | None:
    check_nesting(text, field)
    try:
        return msgspec.json.decode(text, type=Json) if text else None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"{field}: it is not a valid JSON object ({error}).", field) from None
