"""Anthropic's Messages API: POST /v1/messages."""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import msgspec

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.blocks import (
    CHAT_ONLY,
    DIRECT_CALLS,
    ContentBlock,
    ContentBlockRequest,
    add_reasoning,
    tool_call,
)
from llm_gateway.dialects.json_text import JsonArray
from llm_gateway.dialects.media_parts import (
    MESSAGES_MEDIA,
    OTHER_PARTS_REFUSED,
    from_messages_block,
)
from llm_gateway.dialects.rules import FieldRules, hint, refused, unsupported
from llm_gateway.generation.generation import Generation
from llm_proto.errors import InvalidRequest
from llm_proto.sampling import MaxTokens, SamplingParams
from llm_proto.validation.fields import parse_fields
from llm_proto.validation.nesting import check_nesting
from llm_text import Delta

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each kind of block: its type, the type of its deltas, and their field.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}
_NO_LOGPROBS = "A message has no logprobs. Use /v1/chat/completions."
_NO_IMAGE_ERRORS = refused("downsize", remedy="An image that is too large is scaled down.")
_IMAGE_SOURCES = refused("base64", "url", remedy="Only images are read, as base64 or by URL.")
_RULES = {
    "compaction": refused(),
    "container": refused(remedy="This server runs no code."),
    "logprobs": refused(False, remedy=_NO_LOGPROBS),
    "mcp_servers": refused([], remedy="Give their tools in tools, and call them in the client."),
    "messages.content.content.source.type": _IMAGE_SOURCES,
    "messages.content.content.type": refused("text", *MESSAGES_MEDIA, remedy=OTHER_PARTS_REFUSED),
    "messages.content.source.type": _IMAGE_SOURCES,
    "messages.content.content.transformations.oversized_image": _NO_IMAGE_ERRORS,
    "messages.content.status": refused("completed", "failed"),
    "messages.content.transformations.oversized_image": _NO_IMAGE_ERRORS,
    "n_probs": refused(0, remedy=_NO_LOGPROBS),
    "output_config.task_budget": hint(),
    "resumption": refused({"type": "disabled"}),
    "thread": refused(remedy="This server stores nothing. Send the whole conversation."),
    "tools.allowed_callers": DIRECT_CALLS,
    "tools.defer_loading": hint(False),
    "top_logprobs": refused(0, remedy=_NO_LOGPROBS),
}
_FAILED = {"type": "text", "text": "Error: the tool call failed."}


@dataclass(kw_only=True)
class Turn:
    """One turn of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: dict[str, Any] | None = None


@dataclass(kw_only=True)
class ToolChoice:
    """Which tools the model may or must call."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


@dataclass(kw_only=True)
class MessagesOptions:
    """The fields of a Messages request that are not sampling parameters."""

    model: str = ""
    messages: list[Turn]
    system: str | list[dict[str, Any]] | None = None
    max_tokens: MaxTokens | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Any = None
    output_config: dict[str, Any] = field(default_factory=dict)
    output_format: dict[str, Any] | None = None


class MessagesRequest(ContentBlockRequest):
    """A Messages request, run as the chat completion that means the same."""

    fields = (SamplingParams, MessagesOptions)
    renamed: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config",
    }
    rules = FieldRules(CHAT_ONLY | _RULES)

    @classmethod
    def translate(cls, body: Json) -> Json:
        options = parse_fields(MessagesOptions, body)
        messages = [{"role": "system", "content": options.system}] if options.system else []
        asked = max(
            (i for i, turn in enumerate(options.messages) if turn.role == "user"), default=0
        )
        effort = options.output_config.get("effort")
        for i, turn in enumerate(options.messages):
            effort = (turn.output_config or {}).get("effort") or effort
            is_cleared = turn.clear_at == "next_user_message" and i < asked
            if not is_cleared and (turn.content or not turn.output_config):
                messages += _messages(turn, f"messages[{i}].content")
        choice, format = options.tool_choice, options.output_config.get("format")
        named = {"function": {"name": choice.name}}
        chat = {
            "messages": messages,
            "stop": body.get("stop") if options.stop_sequences is None else options.stop_sequences,
            "tools": [_tool(tool, f"tools[{i}]") for i, tool in enumerate(options.tools)],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        }
        if format := format or options.output_format:
            strict = (
                format | {"strict": True} if isinstance(format, dict) else format
            )  # it always is
            chat["response_format"] = {"type": "json_schema", "json_schema": strict}
        if effort:
            chat["reasoning_effort"] = effort
        return body | chat

    @classmethod
    def error(cls, status: int, body: Json) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": body["error"] | {"type": kind}}

    @cached_property
    def _envelope(self) -> Json:
        own = {"id": f"msg_{uuid.uuid4().hex}", "model": self._model_name}
        return {"type": "message", "role": "assistant", **own}

    def _start(self, generation: Generation) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._head(generation) | empty}

    def _open(self, block: ContentBlock) -> Iterator[Json]:
        """Start a block. A call waits until it is whole: clients run any part they can read."""
        if block.kind != "call":
            yield _block_start(block)

    def _grow(self, block: ContentBlock, text: str, logprobs: JsonArray | None) -> Json:
        return {"type": "ping"} if block.kind == "call" else _block_delta(block, text)

    def _close(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "call":
            if _arguments(block) is None:
                name = json.dumps(block.name, ensure_ascii=False)
                block.kind, block.text = "text", f'{{"name": {name}, "arguments": {block.text}'
            yield _block_start(block)
            yield _block_delta(block, block.text)
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: Delta, generation: Generation) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(last), **_usage(generation)}
        yield {"type": "message_stop"}

    def _reply(self, last: Delta, generation: Generation) -> Json:
        content = {"content": list(map(_block, self._blocks))}
        return self._head(generation) | content | self._ending(last)

    def _head(self, generation: Generation) -> Json:
        fingerprint = {"system_fingerprint": generation.system_fingerprint}
        return self._envelope | fingerprint | _usage(generation)

    def _ending(self, last: Delta) -> Json:
        (choice,), stop = self.choices, last.stop_reason
        if last.finish_reason == "length":
            is_full = stop is None and choice.output_tokens != choice.request.params.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}


def _messages(turn: Turn, place: str) -> list[Json]:
    """The chat messages of a turn. Its tool results become messages of their own, and go first."""
    if turn.content is None:
        raise InvalidRequest(f"{place}: this field is required.", "messages")
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[Json] = []
    own: Json = {"role": turn.role, "content": [], "tool_calls": []}
    for i, block in enumerate(turn.content):
        match block:
            case {"type": kind} if kind in ("text", *MESSAGES_MEDIA):
                own["content"].append(from_messages_block(block, f"{place}[{i}]"))
            case {"type": "thinking", "thinking": str(thought)}:
                add_reasoning(own, thought)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                own["tool_calls"].append(tool_call(call_id, name, arguments))
            case {"type": "tool_result", "tool_use_id": call_id}:
                content = _result(block, f"{place}[{i}].content")
                results.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case _:
                raise unsupported(
                    f"{place}[{i}]", "Send a text, image, thinking, tool_use or tool_result block."
                )
    return results if results and not own["content"] else [*results, own]


def _result(block: Json, place: str) -> Any:
    """The content of a tool result. Templates have no mark for a failure, so the text says it."""
    content = block.get("content") or []
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        return content  # to be refused with the rest
    has_failed = block.get("is_error") or block.get("status") == "failed"
    parts = [from_messages_block(part, f"{place}[{i}]") for i, part in enumerate(content)]
    return [_FAILED, *parts] if has_failed else parts


def _tool(tool: Json, place: str) -> Json:
    if tool.get("type") not in (None, "custom", "function") and "input_schema" not in tool:
        raise unsupported(f"{place}.type", "This server has no hosted or predefined tools.")
    if "input_schema" not in tool:
        raise InvalidRequest(f"{place}: it needs an input_schema.", "tools")
    function = tool | {"parameters": tool["input_schema"]}
    if examples := tool.get("input_examples"):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        function["description"] = f"{tool.get('description') or ''}\n{shown}".lstrip()
    return {"function": function}


def _block(block: ContentBlock) -> Json:
    kind, _, key = _BLOCKS[block.kind]
    if block.kind != "call":
        return {"type": kind, key: block.text} | ({"signature": ""} if kind == "thinking" else {})
    return {"type": kind, "id": block.call_id, "name": block.name, "input": _arguments(block)}


def _block_start(block: ContentBlock) -> Json:
    empty = _block(replace(block, text="{}" if block.kind == "call" else ""))
    return {"type": "content_block_start", "index": block.index, "content_block": empty}


def _block_delta(block: ContentBlock, text: str) -> Json:
    _, kind, key = _BLOCKS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _arguments(call: ContentBlock) -> Json | None:
    """A call's parsed arguments; None if they were cut off, or are no JSON object."""
    with suppress(msgspec.DecodeError, InvalidRequest):
        check_nesting(call.text)
        return msgspec.json.decode(call.text, type=Json)
    return None


def _usage(generation: Generation) -> Json:
    """The usage object. Here the input tokens leave out those that were cached."""
    usage = generation.usage(1)
    counts = {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
    return {"usage": counts}
