"""POST /v1/messages"""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

import msgspec

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.blocks import Block, BlockCall, image_part, tool_call
from llm_gateway.generation import Generation
from llm_proto.errors import InvalidRequest
from llm_proto.fields import parse_fields
from llm_proto.nesting import check_nesting
from llm_proto.sampling import MaxTokens, SamplingParams
from llm_text import Delta, TokenLogprob

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
# For each kind of block: its type, the type of its deltas, and their field.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}


@dataclass(kw_only=True)
class Turn:
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


@dataclass(kw_only=True)
class ToolChoice:
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


@dataclass(kw_only=True)
class MessagesOptions:
    model: str = ""
    messages: list[Turn]
    system: str | list[dict[str, Any]] | None = None
    max_tokens: MaxTokens | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: dict[str, Any] = field(default_factory=dict)
    output_config: dict[str, Any] = field(default_factory=dict)
    output_format: dict[str, Any] | None = None


class MessagesCall(BlockCall):
    fields = (SamplingParams, MessagesOptions)
    renamed: ClassVar = {"stop": "stop_sequences", "response_format": "output_config"}

    @classmethod
    def translate(cls, body: Json) -> Json:
        options = parse_fields(MessagesOptions, body)
        messages = [{"role": "system", "content": options.system}] if options.system else []
        for i, turn in enumerate(options.messages):
            messages += _messages(turn, f"messages[{i}].content")
        choice, format = options.tool_choice, options.output_config.get("format")
        named = {"function": {"name": choice.name}}
        chat = {
            "messages": messages,
            "stop": body.get("stop") if options.stop_sequences is None else options.stop_sequences,
            "tools": list(map(_tool, options.tools)),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        }
        if format := format or options.output_format:
            chat["response_format"] = {"type": "json_schema", "json_schema": format}
        if options.thinking:
            chat["reasoning_effort"] = (
                "none" if options.thinking.get("type") == "disabled" else "high"
            )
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
        yield {"type": "message_start", "message": self._envelope | empty | _usage(generation)}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def _grow(self, block: Block, text: str, logprobs: list[TokenLogprob]) -> Json:
        _, kind, key = _BLOCKS[block.kind]
        return {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: text},
        }

    def _close(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: Delta, generation: Generation) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _ending(last), **_usage(generation)}
        yield {"type": "message_stop"}

    def _reply(self, last: Delta, generation: Generation) -> Json:
        content = {"content": list(map(_block, self._blocks))}
        return self._envelope | content | _ending(last) | _usage(generation)


def _messages(turn: Turn, place: str) -> list[Json]:
    """A turn's tool results become messages of their own, before the rest of it."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results: list[Json] = []
    own: Json = {"role": turn.role, "content": [], "tool_calls": []}
    for i, block in enumerate(turn.content):
        match block:
            case {"type": "text" | "image"}:
                own["content"].append(_part(block, f"{place}[{i}]"))
            case {"type": "thinking", "thinking": str(thought)}:
                own["reasoning"] = thought
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                own["tool_calls"].append(tool_call(call_id, name, arguments))
            case {"type": "tool_result", "tool_use_id": call_id}:
                content = block.get("content") or ""
                if isinstance(content, list):
                    content = [
                        _part(part, f"{place}[{i}].content[{j}]") for j, part in enumerate(content)
                    ]
                results.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case _:
                raise InvalidRequest(
                    f"{place}[{i}]: expected a text, image, thinking, tool_use or tool_result "
                    "block.",
                    "messages",
                )
    return results if results and not own["content"] else [*results, own]


def _part(block: Any, place: str) -> Any:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_part(f"data:;base64,{data}", place)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return image_part(url, place)
    return block


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise InvalidRequest("tools: only tools with an input_schema are supported.", "tools")
    return {"function": tool | {"parameters": tool["input_schema"]}}


def _block(block: Block) -> Json:
    kind, _, key = _BLOCKS[block.kind]
    if block.kind != "call":
        return {"type": kind, key: block.text} | ({"signature": ""} if kind == "thinking" else {})
    arguments = {}
    with suppress(msgspec.DecodeError, InvalidRequest):  # they were cut off, or are malformed
        check_nesting(block.text)
        arguments = msgspec.json.decode(block.text, type=Json)
    return {"type": kind, "id": block.call_id, "name": block.name, "input": arguments}


def _ending(last: Delta) -> Json:
    if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
    return {"stop_reason": reasons.get(last.finish_reason or "", "end_turn"), "stop_sequence": None}


def _usage(generation: Generation) -> Json:
    """Here the input tokens leave out those that were cached."""
    usage = generation.usage(1)
    counts = {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
    return {"usage": counts}
