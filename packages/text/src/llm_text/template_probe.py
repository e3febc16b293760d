"""Finds what a chat template keeps, by trying it with sample conversations.

Templates drop what they do not know, without a word.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from llm_proto.errors import InvalidRequest
from llm_text.chat import ChatTemplate
from llm_text.media.processor import MediaProcessor
from llm_text.tools import Toolbox
from llm_text.turns import Message, SystemSupport

MEDIA = "\ue000{}\ue000"  # with a modality, it stands in the text until the template is called
SAMPLE_CALL = ("sample_tool", {"a": "sample argument", "b": "7", "c": [1, "x"]})
_PROPERTIES = {"a": {"type": "string"}, "b": {"type": "string"}, "c": {"type": "array"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
SAMPLE_TOOLS = Toolbox.parse([{"function": {"name": SAMPLE_CALL[0], "parameters": _PARAMETERS}}])
_SYSTEM, _USER = ({"role": role, "content": f"sample {role}"} for role in ("system", "user"))


class CallStyle(NamedTuple):
    """How a template must be given an earlier call."""

    has_text_arguments: bool = False  # and not an object
    has_null_content: bool = False


class TemplateProbe:
    """A chat template, with what it does to tools, system messages and media."""

    def __init__(self, template: ChatTemplate, media: Mapping[str, MediaProcessor]) -> None:
        self.template, self.media = template, media
        self.part_modalities = list(media)  # those that it takes as parts
        self._needs_parts = False  # for text too
        self._dropped_from_results: list[str] = []  # of those, as Gemma 4's first does
        if media:
            self._needs_parts = "sample user" not in self._sample(_USER)
            self.part_modalities = [
                modality
                for modality, processor in media.items()
                if processor.token in self._sample(_USER | {"content": MEDIA.format(modality)})
            ]
        # Without a system message and with one.
        self.prompts = self._sample(_USER), self._sample(_SYSTEM, _USER)
        self.lists_tools = SAMPLE_CALL[0] in self.prompts[0]
        self.call_style, self.written_call = self._probe_calls()
        one, writes_calls = self._exchange(), self.written_call is not None
        self.keeps_results = (self.lists_tools or writes_calls) and (
            "sample result" in self._sample(*one)
        )
        self._dropped_from_results = [
            modality
            for modality in self.part_modalities
            if media[modality].token
            not in self._sample(*one[:2], one[2] | {"content": MEDIA.format(modality)})
        ]
        self.answers_results = self.keeps_results and not self._sample(*one, _USER)
        self.writes_several_calls = self._sample(*self._exchange(2)).count("sample argument") > 1
        self.takes_broken_arguments = "{broken" in self._sample(*self._exchange(text="{broken"))
        thoughtful = one[1] | {"content": "sample text", "thinking": "sample thought"}
        self.takes_text_beside_thought = bool(self._sample(one[0], thoughtful, one[2]))
        self.keeps_text_before_calls = self._probe_text_before_calls()
        self.keeps_stray_results = all(
            "sample result" in self._sample(_USER, *between, one[2])
            for between in ([], [{"role": "assistant", "content": "sample text"}])
        )
        detail = {"type": "string", "description": "sample detail"}
        self.keeps_schemas = self._lists({"a": {"anyOf": [detail]}}) and self._lists(
            {"a": {"$ref": "#/$defs/b"}}, {"$defs": {"b": detail}}
        )
        self.keeps_any_property = self._lists({"description": detail})
        # Without tools and with them.
        self.keeps_system, self.allows_system = zip(
            *map(self._probe_system, (False, True)), strict=True
        )
        has_word = any(f"{q}developer{q}" in template.source for q in "'\"")
        self.knows_developer = has_word and all(self._probe_system(False, "developer")[1])

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        starts_reply: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if self.part_modalities:
            messages = [
                m if m["content"] is None else {**m, "content": self._content(m)} for m in messages
            ]
        return self.template.render(messages, starts_reply, variables)

    def _exchange(
        self, count: int = 1, style: CallStyle | None = None, text: str = ""
    ) -> list[Message]:
        """A question, some calls, and their results."""
        style, (name, arguments) = style or self.call_style, SAMPLE_CALL
        given = text or (json.dumps(arguments) if style.has_text_arguments else arguments)
        function, ids = {"name": name, "arguments": given}, [c * 9 for c in "ab"[:count]]
        if "functions." in self.template.source or "tool_calls_section" in self.template.source:
            ids = [f"functions.{name}:{i}" for i in range(count)]  # it may write only the id
        calls = [{"id": one, "type": "function", "function": function} for one in ids]
        content = None if style.has_null_content else ""
        results = [
            {"role": "tool", "content": "sample result", "tool_call_id": one, "name": name}
            for one in ids
        ]
        return [_USER, {"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def _probe_calls(self) -> tuple[CallStyle, str | None]:
        """The style in which it writes a call, and what then follows the prompt."""
        for has_null_content, has_text in itertools.product((False, True), repeat=2):
            style = CallStyle(has_text, has_null_content)
            if "sample argument" in (whole := self._sample(*self._exchange(style=style))):
                if self.prompts[0] and whole.startswith(self.prompts[0]):
                    return style, whole.removeprefix(self.prompts[0])
                return style, whole.partition(_USER["content"])[2]
        return CallStyle(), None

    def _probe_text_before_calls(self) -> bool:
        """Gemma 4's writes it after the results, and then does not start the next reply."""
        user, call, result = self._exchange()
        first, second = (call | {"content": f"sample text {i}"} for i in (1, 2))
        prompt = self._sample(user, first, result, second, result).rpartition("sample argument")[0]
        return first["content"] in prompt and second["content"] in prompt

    def _lists(self, properties: Message, more: Message | None = None) -> bool:
        """Whether the prompt has the detail that is somewhere in a tool's schema."""
        parameters = {"type": "object", "properties": properties} | (more or {})
        tools = Toolbox.parse([{"function": {"name": SAMPLE_CALL[0], "parameters": parameters}}])
        with suppress(InvalidRequest):
            return "sample detail" in self.render([_USER], True, {"tools": tools.described})
        return False

    def _probe_system(
        self, has_tools: bool, role: str = "system"
    ) -> tuple[SystemSupport, SystemSupport]:
        """Find which system messages it never drops or moves in silence, and which it renders."""
        first, other, user, reply = (
            {"role": own, "content": f"sample {i}"}
            for i, own in enumerate((role, role, "user", "assistant"))
        )
        keeps, allows = [], []
        later = (first, user, reply, other, user), (first, user, other)
        for sample in (first, user), (first, other, user), *later:
            prompt = self._sample(*sample, has_tools=has_tools)
            # One that moves to the top would change the start of the prompt, and lose its cache.
            is_moved = reply in sample and prompt.find(other["content"]) < prompt.find(
                reply["content"]
            )
            allows.append(
                all(m["content"] in prompt for m in sample if m["role"] == role) and not is_moved
            )
            keeps.append(allows[-1] or user["content"] not in prompt)
        keeps[2:], allows[2:] = [all(keeps[2:])], [all(allows[2:])]
        return SystemSupport(*keeps), SystemSupport(*allows)

    def _content(self, message: Mapping[str, Any]) -> str | list[Message]:
        """A message's text as the template takes it, which is as parts if it has media."""
        text: str = message["content"]
        for modality in self._dropped_from_results if message["role"] == "tool" else ():
            text = text.replace(MEDIA.format(modality), self.media[modality].written)
        modalities = "|".join(map(re.escape, self.part_modalities))
        pieces = re.split(MEDIA.format(f"({modalities})"), text)  # every other one is a modality
        if len(pieces) == 1:
            return [{"type": "text", "text": text}] if self._needs_parts else text
        return [
            {"type": piece} if i % 2 else {"type": "text", "text": piece}
            for i, piece in enumerate(pieces)
            if piece
        ]

    def _sample(self, *messages: Mapping[str, Any], has_tools: bool = True) -> str:
        """Render a sample conversation. The result is empty if the template refuses it."""
        with suppress(InvalidRequest):
            return self.render(
                messages, True, {"tools": SAMPLE_TOOLS.described if has_tools else None}
            )
        return ""
