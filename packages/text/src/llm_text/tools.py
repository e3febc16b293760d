"""A request's tools, and its choice among them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import checked
from llm_text.grammar import formats

MAX_TOOLS = 512
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_SAYS_NO_MORE = {"$schema", "description", "properties", "required", "title", "type"}


@dataclass(kw_only=True)
class Function:
    """A function that the model may call, as OpenAI's API defines one."""

    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


@dataclass(kw_only=True)
class Tool:
    """An entry of a request's `tools`."""

    type: Literal["function"] = "function"
    function: Function


@dataclass(frozen=True)
class Toolbox:
    """The functions that a request offers, and whether the model may or must call them."""

    functions: list[Function] = field(default_factory=list)
    choice: Literal["auto", "none", "required"] = "none"
    only: str | None = None  # the one function that must be called
    parallel: bool = True

    @classmethod
    def parse(cls, tools: Any, choice: Any = None, parallel: bool = True) -> "Toolbox":
        """Check and read OpenAI's `tools` and `tool_choice`."""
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
        """The tools in the form that chat templates take."""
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

    def schemas(self) -> Iterator[tuple[Function, dict[str, Any]]]:
        """The functions that a grammar allows, with the schemas of their arguments.

        Where calling is the model's choice, only those of strict functions are enforced.
        """
        for function in self.functions:
            if self.only in (None, function.name):
                is_free = self.choice == "auto" and not function.strict
                own = {} if is_free else function.parameters or _NO_PARAMETERS
                if own.get("properties") == {} and own.keys() <= _SAYS_NO_MORE:
                    own = own | _NO_PARAMETERS
                yield function, {"type": "object"} | own

    def arguments(self) -> Iterator[tuple[str, formats.Format]]:
        """The same by name, as the formats of their JSON."""
        for function, schema in self.schemas():
            name, strict = function.name, bool(function.strict)
            yield name, formats.json_value(schema, "tools", strict=strict, name=name)
