"""Puts messages and tools, as clients send them, into a form that the model's template keeps.

Whatever the template would lose is written into the text of the messages. One that refuses a
conversation is given it again, with its system messages moved, and then with roles that alternate.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from llm_proto.errors import InvalidRequest
from llm_text.media.source import modality_of
from llm_text.past_calls import PastCalls
from llm_text.schema_notes import with_schema_notes
from llm_text.template_probe import MEDIA, TemplateProbe
from llm_text.tool_format import ToolFormat
from llm_text.tools import Toolbox
from llm_text.turns import Message, alternating, leading_system, place_system, without_empty_replies

MAX_MESSAGES = 2**14
ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates read either of the first
_CONTINUE = "\ue000continue here\ue000"


class ChatRenderer:
    """Renders conversations with one chat template, and makes up for what that would drop."""

    def __init__(
        self, probe: TemplateProbe, format: ToolFormat, why_not: Callable[[str], str]
    ) -> None:
        """`why_not` gives the cause with which to refuse a modality that the model lacks."""
        self._probe, self._format, self._why_not = probe, format, why_not
        self._lists_tools = probe.lists_tools and not format.is_foreign
        # Granite explains its format only where the conversation has no system message.
        self._needs_example = list(map(format.parser.needs_example, probe.prompts))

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
        plain = PastCalls(self._probe, self._format).rewrite(plain)
        if tools.functions:
            plain = self._with_tools(plain, tools)
        variables = {"tools": self._listed(tools) or None, **options}
        if not continue_final_message:
            return self._arrange(plain, add_generation_prompt, variables)
        plain[-1]["content"] = (plain[-1]["content"] or "") + _CONTINUE
        prompt, cut, _ = self._arrange(plain, False, variables).rpartition(_CONTINUE)
        if not cut:
            raise InvalidRequest(
                "continue_final_message: the chat template drops that message.",
                "continue_final_message",
            )
        return prompt

    def _listed(self, tools: Toolbox) -> list[Message]:
        """The tools that the template is given."""
        if self._format.is_foreign:
            return []
        if self._probe.keeps_schemas or not self._lists_tools:
            return tools.described
        return [
            tool | {"function": with_schema_notes(tool["function"], self._probe.keeps_any_property)}
            for tool in tools.described
        ]

    def _arrange(
        self, messages: list[Message], starts_reply: bool, variables: Mapping[str, Any]
    ) -> str:
        """Render, rearranging turns only if the template would drop one or refuses their order.

        Each step changes as little as it can, so that the prompt begins as the last turn's did.
        """
        probe, has_tools = self._probe, bool(variables["tools"])
        messages = place_system(messages, probe.keeps_system[has_tools])
        placed = place_system(messages, probe.allows_system[has_tools])
        try:
            return probe.render(messages, starts_reply, variables)
        except InvalidRequest:
            spoken = without_empty_replies(placed) or placed
            tried = [messages]
            for turns in placed, *(alternating(m, probe.answers_results) for m in (placed, spoken)):
                if turns not in tried:
                    tried.append(turns)
            if len(tried) == 1:
                raise
        for turns in tried[1:-1]:
            with suppress(InvalidRequest):
                return probe.render(turns, starts_reply, variables)
        return probe.render(tried[-1], starts_reply, variables)

    def _with_tools(self, messages: list[Message], tools: Toolbox) -> list[Message]:
        """Make one system message, with what the template does not say about the tools.

        That comes first: an agent's own text changes with its folder, and its tools do not.
        """
        count, paragraphs = leading_system(messages), []
        if not self._lists_tools:
            listed = (f.definition for f in tools.functions if not f.defer_loading)
            paragraphs.append("\n".join(["You can call these functions:", *listed]))
        if not self._lists_tools or self._needs_example[count > 0] or not tools.described:
            example = self._format.parser.write([("FUNCTION_NAME", {"PARAMETER": "VALUE"})])
            paragraphs.append(f"To call a function, reply in this form:\n{example}")
        paragraphs += (message["content"] for message in messages[:count])
        if not paragraphs:
            return messages
        return [{"role": "system", "content": "\n\n".join(paragraphs)}, *messages[count:]]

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
        if role == "developer" and not self._probe.knows_developer:
            plain["role"] = "system"
        if thought := next((key for key in _REASONING if key in plain), None):
            plain = {"thinking": plain[thought], **plain, "reasoning_content": plain[thought]}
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
        for modality, processor in self._probe.media.items():
            if processor.read_part(part) is not None:
                is_part = modality in self._probe.part_modalities
                return MEDIA.format(modality) if is_part else processor.written
        kinds = ", and ".join(["text parts", *(one.accepted for one in self._probe.media.values())])
        if (named := modality_of(part)) and named not in self._probe.media:
            raise InvalidRequest(
                f"{place}: {self._why_not(named)}. It takes only {kinds}.", "messages"
            )
        raise InvalidRequest(f"{place}: this model takes only {kinds}.", "messages")
