"""A request's tools, and the ways in which models write calls to them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import checked
from llm_text.grammar.budget import SchemaBudget
from llm_text.grammar.formats import Format, json_value, sequence, text

MAX_TOOLS = 512


@dataclass(kw_only=True)
class Function:
    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


@dataclass(kw_only=True)
class Tool:
    type: Literal["function"] = "function"
    function: Function


@dataclass(frozen=True)
class Toolbox:
    functions: list[Function] = field(default_factory=list)
    choice: Literal["auto", "none", "required"] = "none"
    only: str | None = None  # the one function that must be called
    parallel: bool = True

    @classmethod
    def parse(cls, tools: Any, choice: Any = None, parallel: bool = True) -> "Toolbox":
        """From OpenAI's `tools` and `tool_choice`."""
        listed = checked("tools", tools or [], Annotated[list[Tool], Meta(max_length=MAX_TOOLS)])
        functions = [tool.function for tool in listed]
        names = [function.name for function in functions]
        if len(set(names)) < len(names):
            raise InvalidRequest("tools: two of them have the same name.", "tools")
        match choice:
            case None | "auto" | "none":
                return cls(functions, (choice or "auto") if functions else "none", None, parallel)
            case "required" if functions:
                return cls(functions, "required", None, parallel)
            case {"function": {"name": str(name)}} if name in names:
                return cls(functions, "required", name, False)
        raise InvalidRequest(
            "tool_choice: expected auto, none, or with tools, required or the name of one of them.",
            "tool_choice",
        )

    @property
    def described(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        return [
            {
                "type": "function",
                "function": {
                    "name": function.name,
                    "description": function.description or "",
                    "parameters": function.parameters or {"type": "object", "properties": {}},
                },
            }
            for function in self.functions
        ]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are: opening, each (before, a JSON object, after) with separators, and closing."""

    markers: tuple[str, ...]  # any of these starts calls; they may be special tokens
    opening: str = ""
    before: str = ""
    after: str = ""
    separator: str = ", "
    closing: str = ""
    key: str = "arguments"
    bare: bool = False  # a reply may also be a call with no marker
    explained: bool = False  # the model expects the prompt to show it the format
    short_ids: bool = False  # its template insists on ids of nine letters and digits

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = (json.dumps({"name": n, self.key: a}, ensure_ascii=False) for n, a in calls)
        body = self.separator.join(self.before + call + self.after for call in objects)
        return self.opening + body + self.closing

    def grammar(self, tools: Toolbox) -> Format:
        """One call or more. Where calling is the model's choice, only strict tools are checked."""
        tags, budget = [], SchemaBudget()
        for function in tools.functions:
            if tools.only in (None, function.name):
                schema = {"type": "object"} | (function.parameters or {"properties": {}})
                if tools.choice == "auto" and not function.strict:
                    schema = {"type": "object"}
                name = json.dumps(function.name, ensure_ascii=False)
                begin = f'{self.before}{{"name": {name}, "{self.key}": '
                content = json_value(schema, "tools", budget=budget)
                tags.append({"begin": begin, "content": content, "end": "}" + self.after})
        calls = {"type": "tags_with_separator", "tags": tags, "separator": self.separator}
        counts = {"at_least_one": True, "stop_after_first": not tools.parallel}
        return sequence(text(self.opening), calls | counts, text(self.closing))


HERMES = CallFormat(
    markers=("<tool_call>",),
    before="<tool_call>\n",
    after="\n</tool_call>",
    separator="\n",
    explained=True,
)
# By vLLM's names, in the order in which a chat template is searched for their signs.
CALL_FORMATS = {
    "granite": CallFormat(
        markers=("<|tool_call|>", "<tool_call>"),
        opening="<|tool_call|>[",
        closing="]",
        explained=True,
    ),
    "mistral": CallFormat(
        markers=("[TOOL_CALLS]",), opening="[TOOL_CALLS][", closing="]", short_ids=True
    ),
    "hermes": HERMES,
    "llama3_json": CallFormat(
        markers=("<|python_tag|>",), separator="; ", key="parameters", bare=True
    ),
}
_SIGNS = {"llama3_json": "ipython"}


def detect_format(template: str) -> CallFormat:
    """A template with no sign of any gets the one that is easiest to explain."""
    for name, format in CALL_FORMATS.items():
        if _SIGNS.get(name, format.markers[0]) in template:
            return format
    return HERMES
