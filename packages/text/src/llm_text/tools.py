"""A request's tools, and its choice among them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import checked
from llm_text.grammar import formats

MAX_TOOLS = 512
CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_SAYS_NO_MORE = {"$schema", "description", "properties", "required", "title", "type"}
Name = Annotated[str, Meta(min_length=1, max_length=256)]


@dataclass(kw_only=True)
class InputGrammar:
    """What the input of a custom tool must match."""

    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(kw_only=True)
class InputFormat:
    """The `format` of a custom tool."""

    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None


@dataclass(kw_only=True)
class Function:
    """A function that the model may call, as OpenAI's API defines one."""

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # it can be called, but the prompt does not list it

    @property
    def described(self) -> dict[str, Any]:
        """As chat templates take it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description or "", "parameters": parameters}

    @property
    def definition(self) -> str:
        """As text, for where no template writes it."""
        return json.dumps(self.described, ensure_ascii=False)


@dataclass(kw_only=True)
class CustomFunction(Function):
    """A custom tool as the model sees it: a function of one string. No model knows another way."""

    grammar: InputGrammar | None = None


@dataclass(kw_only=True)
class Custom:
    """A tool whose input is free text, as OpenAI's API defines one."""

    name: Name
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None

    def as_function(self, place: str) -> CustomFunction:
        format, about = self.format or InputFormat(), "The tool's input, as plain text."
        if (grammar := format.grammar if format.type == "grammar" else None) is not None:
            about += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
        elif format.type == "grammar":
            raise InvalidRequest(f"{place}.custom.format: it needs a grammar.", "tools")
        properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
        return CustomFunction(
            name=self.name,
            description=self.description,
            parameters={"type": "object", "properties": properties, "required": [CUSTOM_INPUT]},
            strict=grammar is not None,
            defer_loading=self.defer_loading,
            grammar=grammar,
        )


@dataclass(kw_only=True)
class Tool:
    """An entry of a request's `tools`."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def as_function(self, place: str) -> Function:
        if self.type == "custom" and self.custom is not None:
            return self.custom.as_function(place)
        if self.type == "function" and self.function is not None:
            return self.function
        raise InvalidRequest(f"{place}: it lacks the field {self.type}.", "tools")


@dataclass(frozen=True)
class Toolbox:
    """The functions that a request offers, and whether the model may or must call them."""

    functions: list[Function] = field(default_factory=list)
    choice: Literal["auto", "none", "required"] = "none"
    only: str | None = None  # the one function that must be called
    parallel: bool = True
    allowed: frozenset[str] | None = None  # the others are in the prompt, but cannot be called

    @classmethod
    def parse(cls, tools: Any, choice: Any = None, parallel: bool = True) -> "Toolbox":
        """Check and read OpenAI's `tools` and `tool_choice`."""
        listed = checked("tools", tools or [], Annotated[list[Tool], Meta(max_length=MAX_TOOLS)])
        functions = [tool.as_function(f"tools[{i}]") for i, tool in enumerate(listed)]
        names = {function.name for function in functions}
        if len(names) < len(functions):
            raise InvalidRequest("tools: two of them have the same name.", "tools")
        match choice:
            case None | "auto" | "none":
                return cls(functions, (choice or "auto") if functions else "none", None, parallel)
            case "required" if functions:
                return cls(functions, "required", None, parallel)
            case {"allowed_tools": {"tools": list(some)} as given}:
                mode, allowed = given.get("mode") or "auto", frozenset(map(_name_in, some))
                if allowed <= names and mode == "auto":
                    return cls(functions, "auto" if allowed else "none", None, parallel, allowed)
                if allowed and allowed <= names and mode == "required":
                    return cls(functions, "required", None, parallel, allowed)
            case _ if (name := _name_in(choice)) in names:
                return cls(functions, "required", name, False, frozenset([name]))
        raise InvalidRequest(
            "tool_choice: expected auto, none, or with tools, required, the name of one of them, "
            "or allowed_tools that are among them.",
            "tool_choice",
        )

    @property
    def described(self) -> list[dict[str, Any]]:
        """The tools that the prompt lists, in the form that chat templates take."""
        listed = (function for function in self.functions if not function.defer_loading)
        return [{"type": "function", "function": function.described} for function in listed]

    @property
    def limits_calls(self) -> bool:
        """Whether a call needs a grammar, even where the model may choose to make none."""
        return self.allowed is not None or any(function.strict for function in self.functions)

    def schemas(self) -> Iterator[tuple[Function, dict[str, Any]]]:
        """The functions that a grammar allows, with the schemas of their arguments.

        Where calling is the model's choice, only those of strict functions are enforced.
        """
        for function in self.functions:
            if self.allowed is None or function.name in self.allowed:
                is_free = self.choice == "auto" and not function.strict
                own = {} if is_free else function.parameters or _NO_PARAMETERS
                if own.get("properties") == {} and own.keys() <= _SAYS_NO_MORE:
                    own = own | _NO_PARAMETERS
                yield function, {"type": "object"} | own

    def arguments(
        self, notation: formats.Format | None = None
    ) -> Iterator[tuple[str, formats.Format]]:
        """The same by name, as formats. With no `notation` they are written as JSON."""
        for function, schema in self.schemas():
            name, strict = function.name, bool(function.strict)
            format = formats.json_value(schema, "tools", strict=strict, name=name)
            if isinstance(function, CustomFunction) and function.grammar is not None:
                format["input_grammar"] = vars(function.grammar)
            yield name, format | ({"notation": notation} if notation else {})


def _name_in(choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return ""
