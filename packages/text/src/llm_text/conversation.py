"""Puts messages and tools, as clients send them, into a form that the model's template keeps.

Templates drop what they do not know, without a word. So each is tried once with a sample
conversation, and whatever it loses is from then on written into the text of the messages.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from llm_proto.errors import InvalidRequest
from llm_proto.nesting import check_nesting
from llm_text.chat import ChatTemplate
from llm_text.images.layouts import Layout
from llm_text.images.parts import image_in
from llm_text.replies.tools import CallFormat, Toolbox

Message = dict[str, Any]

MAX_MESSAGES = 2**14
ROLES = ("system", "developer", "user", "assistant", "tool")
_CUT = "\ue000continue here\ue000"
_IMAGE = "\ue000image\ue000"  # stands in the text until the template is called


class Conversations:
    def __init__(self, template: ChatTemplate, calls: CallFormat, images: Layout | None) -> None:
        self._template = template
        self._calls = calls
        self._knows_developer = any(f"{q}developer{q}" in template.source for q in "'\"")
        system, user = ({"role": role, "content": f"sample {role}"} for role in ("system", "user"))
        call = {"name": "sample_tool", "arguments": {"a": "sample argument"}}
        calling = {"role": "assistant", "content": ""}
        asked = {"tool_calls": [{"id": "a" * 9, "type": "function", "function": call}]}
        result = {"role": "tool", "content": "sample result", "tool_call_id": "a" * 9}
        self._image = _IMAGE if images else None
        self._needs_parts = False
        if images is not None:
            self._needs_parts = "sample user" not in self._sample(user)
            if images.token not in self._sample(user | {"content": _IMAGE}):
                self._image, self._needs_parts = images.written, False
        self._lists_tools = "sample_tool" in self._sample(user)
        self._writes_calls = "sample argument" in self._sample(user, calling | asked, result)
        self._keeps_results = self._lists_tools and "sample result" in self._sample(
            user, calling | asked, result
        )
        self._has_system = "sample system" in self._sample(system, user)
        # Granite explains its format only where the conversation has no system message.
        self._explains = [
            not calls.explained or any(marker in prompt for marker in calls.markers)
            for prompt in (self._sample(user), self._sample(system, user))
        ]

    def render(
        self,
        messages: Sequence[Any],
        tools: Toolbox,
        options: Mapping[str, Any],
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        if not messages:
            raise InvalidRequest("messages: at least one is needed.", "messages")
        if len(messages) > MAX_MESSAGES:
            raise InvalidRequest(
                f"messages: there are {len(messages):,}, and the limit is {MAX_MESSAGES:,}.",
                "messages",
            )
        plain = [self._plain(message, f"messages[{i}]") for i, message in enumerate(messages)]
        if tools.functions:
            plain = self._with_tools(plain, tools)
        variables = {"tools": tools.described or None, "documents": None, **options}
        if not continue_final_message:
            return self._render(plain, add_generation_prompt, variables)
        plain[-1]["content"] += _CUT
        prompt, cut, _ = self._render(plain, False, variables).rpartition(_CUT)
        if not cut:
            raise InvalidRequest(
                "continue_final_message: the chat template drops that message.",
                "continue_final_message",
            )
        return prompt

    def _render(
        self,
        messages: Sequence[Mapping[str, Any]],
        starts_reply: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if self._image == _IMAGE:
            messages = [
                {**m, "content": _parts(m["content"])}
                if self._needs_parts or _IMAGE in m["content"]
                else m
                for m in messages
            ]
        return self._template.render(messages, starts_reply, variables)

    def _sample(self, *messages: Mapping[str, Any]) -> str:
        tools = Toolbox.parse([{"function": {"name": "sample_tool"}}]).described
        with suppress(InvalidRequest):
            return self._render(messages, True, {"tools": tools, "documents": None})
        return ""

    def _with_tools(self, messages: list[Message], tools: Toolbox) -> list[Message]:
        count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        paragraphs, rest = [message["content"] for message in messages[:count]], messages[count:]
        if not self._lists_tools:
            listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools.described)
            paragraphs.append("\n".join(["You can call these functions:", *listed]))
        if not (self._lists_tools and self._explains[count > 0]):
            example = self._calls.write([("FUNCTION_NAME", {"PARAMETER": "VALUE"})])
            paragraphs.append(f"To call a function, reply in this form:\n{example}")
        if not paragraphs:
            return rest
        if self._has_system or not rest:
            return [{"role": "system", "content": "\n\n".join(paragraphs)}, *rest]
        return [rest[0] | {"content": "\n\n".join([*paragraphs, rest[0]["content"]])}, *rest[1:]]

    def _plain(self, message: Any, place: str) -> Message:
        """The message with text content, and no null fields."""
        if not isinstance(message, Mapping):
            raise InvalidRequest(
                f"{place}: expected an object with a role and content.", "messages"
            )
        plain = {key: value for key, value in message.items() if value is not None}
        role, content = plain.get("role"), plain.get("content")
        if role not in ROLES:
            raise InvalidRequest(f"{place}.role: expected one of {', '.join(ROLES)}.", "messages")
        if plain.get("function_call"):
            raise InvalidRequest(f"{place}.function_call: use tool_calls.", "messages")
        content = "" if content is None and role == "assistant" else content
        plain["content"] = _text(content, place, self._image)
        if role == "developer" and not self._knows_developer:
            plain["role"] = "system"
        if "reasoning" in plain:
            plain["reasoning_content"] = plain["reasoning"]
        if "tool_call_id" in plain:
            plain["tool_call_id"] = self._id(plain["tool_call_id"])
        if role == "tool" and not self._keeps_results:
            return {
                "role": "user",
                "content": f"<tool_response>\n{plain['content']}\n</tool_response>",
            }
        if calls := plain.pop("tool_calls", None):
            self._add_calls(plain, calls if isinstance(calls, list) else [None], place)
        return plain

    def _add_calls(self, message: Message, given: list[Any], place: str) -> None:
        calls = [_call(call, f"{place}.tool_calls[{i}]") for i, call in enumerate(given)]
        if self._writes_calls:
            message["tool_calls"] = [
                {
                    "id": self._id(call.get("id", "")),
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for call, (name, arguments) in zip(given, calls, strict=True)
            ]
        else:
            message["content"] = f"{message['content']}\n{self._calls.write(calls)}".lstrip()

    def _id(self, given: object) -> str:
        text = str(given)
        if self._calls.short_ids and not (len(text) == 9 and text.isalnum()):
            return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
        return text


def _call(call: Any, place: str) -> tuple[str, Any]:
    """Its name and arguments. Those that are not JSON, as a model may write, stay text."""
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments: Any = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(ValueError):
                    check_nesting(arguments)
                    arguments = json.loads(arguments)
            return name, arguments
    raise InvalidRequest(f"{place}: expected a function with a name and arguments.", "messages")


def _text(content: Any, place: str, image: str | None) -> str:
    """`image` is written for each, if the model takes them."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{place}.content: expected text, or a list of parts.", "messages")
    pieces: list[str] = []
    joint = ""
    for i, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                pieces += joint, text
                joint = "\n"
            case _ if image is not None and image_in(part) is not None:
                pieces.append(image)
                joint = ""
            case _:
                kinds = "text parts" if image is None else "text parts, and images with a URL"
                raise InvalidRequest(
                    f"{place}.content[{i}]: this model takes only {kinds}.", "messages"
                )
    return "".join(pieces)


def _parts(text: str) -> list[Message]:
    parts: list[Message] = []
    for i, piece in enumerate(text.split(_IMAGE)):
        parts += [{"type": "image"}] if i else []
        parts += [{"type": "text", "text": piece}] if piece else []
    return parts or [{"type": "text", "text": ""}]
