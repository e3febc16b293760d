"""OpenAI's POST /v1/responses. Nothing is stored, so a request must carry its whole history."""

import itertools
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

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
    OTHER_PARTS_REFUSED,
    RESPONSES_MEDIA,
    from_responses_part,
)
from llm_gateway.dialects.rules import FieldRule, FieldRules, hint, refused, unsupported
from llm_gateway.generation.generation import Generation
from llm_gateway.models import ServedModel
from llm_proto.sampling import MaxTokens, SamplingParams
from llm_proto.validation.fields import parse_fields
from llm_text import Delta

_STATEFUL = FieldRule(
    lambda value: not value, "This server stores nothing. Send the whole conversation as input."
)
_PARTS = refused(
    *("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"),
    *RESPONSES_MEDIA,
    remedy=OTHER_PARTS_REFUSED,
)
_RULES = {
    "background": _STATEFUL,
    "conversation": _STATEFUL,
    "enable_response_messages": refused(False),
    "image.context_compression": hint("auto", "disabled"),
    "input.content.detail": hint("auto"),
    "input.content.file_id": refused("", remedy="Send the image as image_url."),
    "input.content.type": _PARTS,
    "input.namespace": refused(""),
    "input.output.detail": hint("auto"),
    "input.output.file_id": refused("", remedy="Send the image as image_url."),
    "input.output.type": _PARTS,
    "previous_input_messages": refused([], remedy="Send them as input."),
    "previous_response_id": _STATEFUL,
    "prompt": _STATEFUL,
    "prompt_cache_options.prewarm": refused(False, remedy="Set max_output_tokens to 1."),
    "reasoning.context": hint("auto"),
    "reasoning.experimental": refused({}),
    "reasoning.generate_summary": hint(),
    "reasoning.mode": hint("standard"),
    "reasoning.summary": hint(),
    "text.format.description": hint(""),
    "tools.allowed_callers": DIRECT_CALLS,
    "tools.async": refused(False),
    "tools.defer_loading": hint(False),
    "tools.output_schema": hint(),
}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p", "user")
# For each kind of block: the start of its id, and the name of its deltas.
_BLOCKS = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


@dataclass(kw_only=True)
class ResponsesOptions:
    """The fields of a Responses request that are not sampling parameters."""

    model: str = ""
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    stream: bool = False
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = field(default_factory=dict)
    reasoning: Any = None
    include: list[str] = field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"


class ResponsesRequest(ContentBlockRequest):
    """A Responses request, run as the chat completion that means the same."""

    fields = (SamplingParams, ResponsesOptions)
    renamed: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text",
    }
    rules = FieldRules(CHAT_ONLY | _RULES)

    def __init__(self, body: Json, model: ServedModel) -> None:
        super().__init__(body, model, drops_turns=body.get("truncation") == "auto")
        self._id, self._created = uuid.uuid4().hex, int(time.time())
        self._numbers = itertools.count()

    @classmethod
    def translate(cls, body: Json) -> Json:
        options = parse_fields(ResponsesOptions, body)
        for i, tool in enumerate(options.tools):
            if tool.get("type") != "function":
                raise unsupported(f"tools[{i}].type", "Only function tools are.")
        system = (
            [{"role": "system", "content": options.instructions}] if options.instructions else []
        )
        items = options.input
        format, choice = options.text.get("format"), options.tool_choice
        if isinstance(choice, dict) and choice.get("type", "function") != "function":
            raise unsupported("tool_choice.type", "Give auto, none, required or a function.")
        chat = {
            "messages": system
            + _messages([{"role": "user", "content": items}] if isinstance(items, str) else items),
            "max_tokens": options.max_output_tokens,
            "tools": [{"function": tool} for tool in options.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": choice},
            "response_format": format,
            "verbosity": options.text.get("verbosity"),
            "logprobs": "message.output_text.logprobs" in options.include
            or bool(body.get("top_logprobs") or body.get("logprobs")),
        }
        return body | {name: value for name, value in chat.items() if value is not None}

    @classmethod
    def error(cls, status: int, body: Json) -> Json:
        """An error with its fields both at the top and nested, since clients read either."""
        return {**body["error"], **body, "type": "error"}

    def failure_events(self, status: int, body: Json, generation: Generation) -> list[Json]:
        opening = self.events([], generation)
        event = self.error(status, body) | {"sequence_number": next(self._numbers)}
        code = "server_error" if status >= 500 else "invalid_prompt"
        items = [self._item(block) for block in self._blocks]
        response = self._response("failed", generation) | {
            "error": {"code": code, "message": body["error"]["message"]},
            "output": items[:-1] + [item | {"status": "incomplete"} for item in items[-1:]],
        }
        return [*opening, event, self._event("failed", response=response)]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _place(self, block: ContentBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_BLOCKS[block.kind][0]}_{self._id}{block.index}"

    def _start(self, generation: Generation) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress", generation))

    def _open(self, block: ContentBlock) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            empty = _part(ContentBlock(block.kind, block.index))
            yield self._event("content_part.added", **self._place(block), part=empty)

    def _grow(self, block: ContentBlock, text: str, logprobs: JsonArray | None) -> Json:
        scores: Json = {"logprobs": logprobs or []} if block.kind == "text" else {}
        name = f"{_BLOCKS[block.kind][1]}.delta"
        return self._event(name, **self._place(block), delta=text, **scores)

    def _close(self, block: ContentBlock) -> Iterator[Json]:
        name, place = f"{_BLOCKS[block.kind][1]}.done", self._place(block)
        if block.kind == "call":
            yield self._event(name, **place, name=block.name, arguments=block.text)
        else:
            yield self._event(name, **place, text=block.text, logprobs=block.logprobs)
            yield self._event("content_part.done", **place, part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _end(self, last: Delta, generation: Generation) -> Iterator[Json]:
        response = self._reply(last, generation)
        yield self._event(response["status"], response=response)

    def _reply(self, last: Delta, generation: Generation) -> Json:
        usage, cut = generation.usage(1), last.finish_reason == "length"
        return self._response("incomplete" if cut else "completed", generation) | {
            "output": list(map(self._item, self._blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def _response(self, status: str, generation: Generation) -> Json:
        body = self._body
        return {
            **{name: body.get(name) for name in _ECHOED},
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model_name,
            "status": status,
            "error": None,
            "output": [],
            "store": False,
            "system_fingerprint": generation.system_fingerprint,
            "truncation": body.get("truncation") or "disabled",
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        }

    def _item(self, block: ContentBlock, status: str = "completed") -> Json:
        cut = self._last and self._last.finish_reason == "length" and block is self._blocks[-1]
        content = [_part(block)] if status == "completed" else []
        item = {"id": self._item_id(block), "status": "incomplete" if cut and content else status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {**item, "type": "function_call", **call}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}


def _part(block: ContentBlock) -> Json:
    part = {"type": _BLOCKS[block.kind][1], "text": block.text}
    if block.kind == "text":
        return {**part, "annotations": [], "logprobs": block.logprobs}
    return part


def _messages(items: list[Json]) -> list[Json]:
    """The chat messages of the input. Adjacent reasoning, text and calls make one message."""
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for i, item in enumerate(items):
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name}:
                call = tool_call(call_id, name, item.get("arguments"))
                assistant().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                parts = _parts(output, f"input[{i}].output")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})
            case {"type": "reasoning", "content": [{"text": str()}, *_] as parts}:
                for part in parts:
                    add_reasoning(assistant(), part.get("text") if isinstance(part, dict) else None)
            case {"type": "reasoning"}:
                pass
            case {"role": "assistant", "content": content} if "content" not in assistant():
                assistant()["content"] = _parts(content, f"input[{i}].content")
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _parts(content, f"input[{i}].content")})
            case _:
                raise unsupported(
                    f"input[{i}]", "Send a message, reasoning, a function call or its output."
                )
    return messages


def _parts(content: Any, place: str) -> Any:
    def plain(i: int, part: Any) -> Any:
        match part:
            case {"type": "input_text" | "output_text"}:
                return part | {"type": "text"}
        return from_responses_part(part, f"{place}[{i}]")

    return (
        list(itertools.starmap(plain, enumerate(content))) if isinstance(content, list) else content
    )
