"""Renders a conversation with a model's chat template, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm_proto.errors import InvalidRequest, SetupError

_ROLES = ("system", "developer", "user", "assistant", "tool")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """It offers templates the same functions and variables as transformers does."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source, dict(named_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"The chat template, line {error.lineno}: {error.message}") from None
        self._knows_developer = "'developer'" in source or '"developer"' in source

    def render(
        self, messages: Sequence[Any], add_generation_prompt: bool, options: Mapping[str, Any]
    ) -> str:
        if not messages:
            raise InvalidRequest("messages: at least one is needed.", "messages")
        variables = {
            "tools": None,
            "documents": None,
            **options,
            "messages": [self._plain(m, f"messages[{i}]") for i, m in enumerate(messages)],
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(
                f"messages: the model's chat template refused them: {error}", "messages"
            ) from None

    def _plain(self, message: Any, place: str) -> dict[str, Any]:
        """The message in the form that all templates take: text content, and no null fields."""
        if not isinstance(message, Mapping):
            raise InvalidRequest(
                f"{place}: expected an object with a role and content.", "messages"
            )
        role = message.get("role")
        if role not in _ROLES:
            raise InvalidRequest(f"{place}.role: expected one of {', '.join(_ROLES)}.", "messages")
        if message.get("tool_calls") or message.get("function_call"):
            raise InvalidRequest(f"{place}.tool_calls: tools are not supported.", "messages")
        content = message.get("content")
        return {
            **{key: value for key, value in message.items() if value is not None},
            "role": "system" if role == "developer" and not self._knows_developer else role,
            "content": "" if content is None and role == "assistant" else _text(content, place),
        }


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"{place}.content: expected text, or a list of parts.", "messages")
    for i, part in enumerate(content):
        match part:
            case {"type": "text", "text": str()}:
                continue
        raise InvalidRequest(
            f'{place}.content[{i}]: this model takes only {{"type": "text", "text": ...}} parts.',
            "messages",
        )
    return "\n".join(part["text"] for part in content)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
