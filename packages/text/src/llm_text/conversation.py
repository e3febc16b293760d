"""Puts messages and tools, as clients send them, into a form that the model's template keeps.

Templates drop what they do not know, without a word. So each is tried once with a sample
conversation, and whatever it loses is from then on written into the text of the messages.
A template that refuses a conversation is given it again, with roles that alternate.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from llm_proto.errors import InvalidRequest
from llm_proto.validation.nesting import check_nesting
from llm_text.chat import ChatTemplate
from llm_text.media.processor import MediaProcessor
from llm_text.tool_parsers.base import ToolParser
from llm_text.tools import CUSTOM_INPUT, Toolbox
from llm_text.turns import Message, SystemSupport, alternating, leading_system, place_system

MAX_MESSAGES = 2**14
ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates read either of the first
_CONTINUE = "\ue000continue here\ue000"
_MEDIA = "\ue000{}\ue000"  # with a modality, it stands in the text until the template is called


class ChatRenderer:
    """Renders conversations with one chat template, and makes up for what that would drop."""

    def __init__(
        self, template: ChatTemplate, tool_parser: ToolParser, media: Mapping[str, MediaProcessor]
    ) -> None:
        self._template = template
        self._tool_parser = tool_parser
        self._knows_developer = any(f"{q}developer{q}" in template.source for q in "'\"")
        system, user = ({"role": role, "content": f"sample {role}"} for role in ("system", "user"))
        call = {"name": "sample_tool", "arguments": {"a": "sample argument"}}
        calling = {"role": "assistant", "content": ""}
        asked = {"tool_calls": [{"id": "a" * 9, "type": "function", "function": call}]}
        result = {"role": "tool", "content": "sample result", "tool_call_id": "a" * 9}
        self._media = media
        self._part_modalities = list(media)  # those that the template takes as parts
        self._needs_parts = False  # for text too
        if media:
            self._needs_parts = "sample user" not in self._sample(user)
            self._part_modalities = [
                modality
                for modality, processor in media.items()
                if processor.token in self._sample(user | {"content": _MEDIA.format(modality)})
            ]
        self._lists_tools = "sample_tool" in self._sample(user)
        self._writes_calls = "sample argument" in self._sample(user, calling | asked, result)
        self._keeps_results = self._lists_tools and "sample result" in self._sample(
            user, calling | asked, result
        )
        self._answers_results = self._keeps_results and not self._sample(
            user, calling | asked, result, user
        )
        # Without tools and with them.
        self._keeps_system, self._allows_system = zip(
            *map(self._probe_system, (False, True)), strict=True
        )
        # Granite explains its format only where the conversation has no system message.
        self._needs_example = [
            tool_parser.needs_example(prompt)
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
        plain = [self._normalize(message, f"messages[{i}]") for i, message in enumerate(messages)]
        if tools.functions:
            plain = self._with_tools(plain, tools)
        variables = {"tools": tools.described or None, **options}
        if not continue_final_message:
            return self._arrange(plain, add_generation_prompt, variables)
        plain[-1]["content"] += _CONTINUE
        prompt, cut, _ = self._arrange(plain, False, variables).rpartition(_CONTINUE)
        if not cut:
            raise InvalidRequest(
                "continue_final_message: the chat template drops that message.",
                "continue_final_message",
            )
        return prompt

    def _arrange(
        self, messages: list[Message], starts_reply: bool, variables: Mapping[str, Any]
    ) -> str:
        """Render, rearranging turns only if the template would drop one or refuses their order."""
        has_tools = bool(variables["tools"])
        messages = place_system(messages, self._keeps_system[has_tools])
        try:
            return self._render(messages, starts_reply, variables)
        except InvalidRequest:
            placed = place_system(messages, self._allows_system[has_tools])
            if (turns := alternating(placed, self._answers_results)) == messages:
                raise
        return self._render(turns, starts_reply, variables)

    def _probe_system(self, has_tools: bool) -> tuple[SystemSupport, SystemSupport]:
        """Find which system messages the template never drops in silence, and which it renders."""
        first, other, user, reply = (
            {"role": role, "content": f"sample {i}"}
            for i, role in enumerate(("system", "system", "user", "assistant"))
        )
        keeps, allows = [], []
        for sample in (first, user), (first, other, user), (first, user, reply, other, user):
            prompt = self._sample(*sample, has_tools=has_tools)
            allows.append(all(m["content"] in prompt for m in sample if m["role"] == "system"))
            keeps.append(allows[-1] or user["content"] not in prompt)
        return SystemSupport(*keeps), SystemSupport(*allows)

    def _render(
        self,
        messages: Sequence[Mapping[str, Any]],
        starts_reply: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if self._part_modalities:
            messages = [{**m, "content": self._content(m["content"])} for m in messages]
        return self._template.render(messages, starts_reply, variables)

    def _content(self, text: str) -> str | list[Message]:
        """A message's text as the template takes it, which is as parts if it has media."""
        modalities = "|".join(map(re.escape, self._part_modalities))
        pieces = re.split(_MEDIA.format(f"({modalities})"), text)  # every other one is a modality
        if len(pieces) == 1:
            return [{"type": "text", "text": text}] if self._needs_parts else text
        return [
            {"type": piece} if i % 2 else {"type": "text", "text": piece}
            for i, piece in enumerate(pieces)
            if piece
        ]

    def _sample(self, *messages: Mapping[str, Any], has_tools: bool = True) -> str:
        """Render a sample conversation. The result is empty if the template refuses it."""
        tools = Toolbox.parse([{"function": {"name": "sample_tool"}}]).described
        with suppress(InvalidRequest):
            return self._render(messages, True, {"tools": tools if has_tools else None})
        return ""

    def _with_tools(self, messages: list[Message], tools: Toolbox) -> list[Message]:
        """Make one system message, with what the template does not say about the tools."""
        count = leading_system(messages)
        paragraphs, rest = [message["content"] for message in messages[:count]], messages[count:]
        if not self._lists_tools:
            listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools.described)
            paragraphs.append("\n".join(["You can call these functions:", *listed]))
        if not self._lists_tools or self._needs_example[count > 0]:
            example = self._tool_parser.write([("FUNCTION_NAME", {"PARAMETER": "VALUE"})])
            paragraphs.append(f"To call a function, reply in this form:\n{example}")
        if not paragraphs:
            return rest
        return [{"role": "system", "content": "\n\n".join(paragraphs)}, *rest]

    def _normalize(self, message: Any, place: str) -> Message:
        """Check a message, and return it with text as its content and no null fields."""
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
        plain["content"] = self._text(content, place)
        if role == "developer" and not self._knows_developer:
            plain["role"] = "system"
        if thought := next((key for key in _REASONING if key in plain), None):
            plain = {"thinking": plain[thought], **plain, "reasoning_content": plain[thought]}
        if "tool_call_id" in plain:
            plain["tool_call_id"] = self._call_id(plain["tool_call_id"])
        if role == "tool" and not self._keeps_results:
            return {
                "role": "user",
                "content": f"<tool_response>\n{plain['content']}\n</tool_response>",
            }
        if calls := plain.pop("tool_calls", None):
            self._add_calls(plain, calls if isinstance(calls, list) else [None], place)
        return plain

    def _text(self, content: Any, place: str) -> str:
        """Join a message's parts into one text."""
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise InvalidRequest(f"{place}.content: expected text, or a list of parts.", "messages")
        pieces: list[str] = []
        joint = ""
        for i, part in enumerate(content):
            match part:
                case {"type": "text", "text": str(text)} | {
                    "type": "refusal",
                    "refusal": str(text),
                }:
                    pieces += joint, text
                    joint = "\n"
                case _:
                    pieces.append(self._media_text(part, f"{place}.content[{i}]"))
                    joint = ""
        return "".join(pieces)

    def _media_text(self, part: Any, place: str) -> str:
        """The text that stands for a part with media. Any other part is refused."""
        for modality, processor in self._media.items():
            if processor.read_part(part) is not None:
                is_part = modality in self._part_modalities
                return _MEDIA.format(modality) if is_part else processor.written
        kinds = ", and ".join(["text parts", *(one.accepted for one in self._media.values())])
        raise InvalidRequest(f"{place}: this model takes only {kinds}.", "messages")

    def _add_calls(self, message: Message, given: list[Any], place: str) -> None:
        calls = [_read_call(call, f"{place}.tool_calls[{i}]") for i, call in enumerate(given)]
        if self._writes_calls:
            message["tool_calls"] = [
                {
                    "id": self._call_id(call.get("id", "")),
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                for call, (name, arguments) in zip(given, calls, strict=True)
            ]
        else:
            written = self._tool_parser.write(calls)
            message["content"] = f"{message['content']}\n{written}".lstrip()

    def _call_id(self, given: object) -> str:
        return self._tool_parser.template_call_id(str(given))


def _read_call(call: Any, place: str) -> tuple[str, Any]:
    """A past call's name and arguments. A model may write invalid JSON, and that stays text."""
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments: Any = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(ValueError):
                    check_nesting(arguments)
                    arguments = json.loads(arguments)
            return name, arguments
        case {"custom": {"name": str(name), "input": str(text)}}:
            return name, {CUSTOM_INPUT: text}
    raise InvalidRequest(f"{place}: expected a function with a name and arguments.", "messages")
