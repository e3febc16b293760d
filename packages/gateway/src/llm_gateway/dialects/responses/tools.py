"""Gathers a Responses request's tools into chat's flat list, and maps their names back."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.blocks import DIRECT_CALLS
from llm_gateway.dialects.places import Placed, field_of, relocating
from llm_gateway.dialects.responses.members import member, members, placed
from llm_gateway.dialects.rules import unsupported
from llm_proto.errors import InvalidRequest
from llm_text import Toolbox
from llm_text.tools import MAX_TOOLS, Name

_DEFAULT_NAMESPACE = "functions"  # prompts name its tools without it
_LONGEST_JOINED = 240  # so that a name with a namespace and a number is still a valid one
_MOST_NAMES = 4 * MAX_TOOLS  # of tools present and past
_MOST_SCANS = 4 * MAX_TOOLS  # a reference or a replacement may go through them all
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


class ToolName(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    is_search: bool = False

    @classmethod
    def of(cls, call: Json, place: str) -> "ToolName":
        """The tool that a call or a reference names."""
        namespace = member(call, "namespace", str | None, place)
        return cls(member(call, "name", str, place), namespace or "")


SEARCH = ToolName("tool_search", is_search=True)


@dataclass
class _Tool:
    kind: str  # function or custom
    fields: Placed  # chat's, but for the name and defer_loading
    is_deferred: bool = False
    is_found: bool = False  # declared by the result of a search
    is_enabled: bool = True


class ToolCatalog:
    """The tools of a request and of its items, each under a name that no other has.

    A name is given once, in the order of the conversation, so that later turns keep the prefix.
    """

    def __init__(self) -> None:
        self.hints: set[str] = set()
        self._tools: dict[ToolName, _Tool] = {}
        self._hosted: dict[str, Json] = {}  # by type; the chat form answers for them
        self._flat: dict[ToolName, str] = {}
        self._by_flat: dict[str, ToolName] = {}
        self._numbers, self._scans = itertools.count(2), itertools.count(1)

    def declare(self, given: list[tuple[Json, str]], is_found: bool = False) -> list[ToolName]:
        """Add tools, in place of earlier ones of the same names. Returns those that can be run."""
        new: dict[ToolName, _Tool] = {}
        for name, tool in itertools.chain.from_iterable(itertools.starmap(self._read, given)):
            if new.setdefault(name, tool) is not tool:
                place = tool.fields.place
                raise InvalidRequest(f"{place}: two tools have the same name.", field_of(place))
        for name in sorted(new, key=lambda name: bool(name.namespace) or name.is_search):
            self.flat_name(name)  # plain names first, so that they stay as they are
        for name, tool in new.items():
            if is_found and (known := self._tools.get(name)):
                tool.is_deferred, tool.is_found = known.is_deferred, known.is_found
            elif is_found:  # the result shows it, and the list in the prompt stays as it was
                tool.is_deferred = tool.is_found = True
            self._tools[name] = tool
        return list(new)

    def update(self, change: Json, place: str) -> None:
        """Apply the `tools` of a configuration_update item."""
        if change.get("replace") is not None:
            self._count_scan(place)
            self._hosted.clear()
            for tool in self._tools.values():
                tool.is_enabled = False
        for reference, at in members(change, "remove", place):
            self._hosted.pop(member(reference, "type", str, at), None)
            for name in self._referred(reference, at):
                self._tools[name].is_enabled = False
        for entry, at in members(change, "replace", place) + members(change, "add", place):
            if entry.get("reference") is None:
                self.declare([(member(entry, "definition", Json, at), f"{at}.definition")])
                continue
            for name in self._known(member(entry, "reference", Json, at), f"{at}.reference"):
                self._tools[name].is_enabled = True

    def flat_name(self, name: ToolName) -> str:
        """What the model calls a tool, whether or not it is still offered."""
        if name not in self._flat:
            if len(self._flat) == _MOST_NAMES:
                raise InvalidRequest(f"tools: there are over {_MOST_NAMES:,} names.", "tools")
            flat = wanted = name.name
            if name.namespace not in ("", _DEFAULT_NAMESPACE):
                flat = wanted = f"{name.namespace.rstrip('_')}__{name.name}"[-_LONGEST_JOINED:]
            while flat in self._by_flat:
                flat = f"{wanted[-_LONGEST_JOINED:]}_{next(self._numbers)}"
            self._flat[name], self._by_flat[flat] = flat, name
        return self._flat[name]

    def called(self, flat: str) -> ToolName:
        """The tool that the model means. It may follow a prompt that has the client's own names."""
        if (name := self._by_flat.get(flat)) not in self._tools:
            meant = [n for n in self._tools if flat in (n.name, f"{n.namespace}.{n.name}")]
            name = meant[0] if len(meant) == 1 else name
        return name or ToolName(flat)

    def definitions(self, names: list[ToolName]) -> str:
        """The text that shows tools where a search has found them."""
        tools = list(map(self._chat_tool, names))
        with relocating({"tools": tools}):
            return "\n".join(function.definition for function in Toolbox.parse(tools).functions)

    def chat_tools(self) -> list[Json]:
        """The chat request's `tools`. With no search to find them, deferred ones are listed."""
        enabled = {name: tool for name, tool in self._tools.items() if tool.is_enabled}
        deferred = [name for name, tool in enabled.items() if tool.is_deferred]
        tools = {name: self._chat_tool(name) for name in enabled}
        if SEARCH in enabled:
            for name in deferred:
                tools[name][enabled[name].kind]["defer_loading"] = name != SEARCH
            if hidden := [self._flat[name] for name in deferred if not enabled[name].is_found]:
                search = tools[SEARCH]["function"]
                search["description"] += f"\n\nThese are among its tools: {', '.join(hidden)}."
        elif not all(enabled[name].is_found for name in deferred):
            self.hints.add("tools.defer_loading")
        return [*tools.values(), *self._hosted.values()]

    def chat_choice(self, choice: str | Json) -> str | Json:
        """The chat request's `tool_choice`."""
        if isinstance(choice, str):
            return choice
        if choice.get("type") == "allowed_tools":
            tools = self._chosen(members(choice, "tools", "tool_choice"))
            allowed = {"mode": choice.get("mode"), "tools": tools}
        elif len(tools := self._chosen([(choice, "tool_choice")])) == 1:
            return tools[0]
        else:
            allowed = {"mode": "required", "tools": tools}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def _chosen(self, references: list[tuple[Json, str]]) -> list[Json]:
        """The chat form of references. A hosted tool's stays, for that form to answer."""
        names, hosted = set(), []
        for reference, place in references:
            names.update(meant := self._known(reference, place))
            hosted += [] if meant else [reference]
        return hosted + [
            {"type": tool.kind, tool.kind: {"name": self._flat[name]}}
            for name, tool in self._tools.items()
            if name in names and tool.is_enabled
        ]

    def _known(self, reference: Json, place: str) -> list[ToolName]:
        """The tools that a reference means, which only for a hosted one may be none."""
        names = self._referred(reference, place)
        if not names and reference.get("type") in (None, "function", "custom", "namespace"):
            raise InvalidRequest(
                f"{place}.name: {reference['name'][:64]!r} does not name one of the tools.",
                field_of(place),
            )
        return names

    def _referred(self, reference: Json, place: str) -> list[ToolName]:
        self._count_scan(place)
        match reference.get("type"):
            case None | "function" | "custom":
                if (name := ToolName.of(reference, place)) not in self._tools:
                    name = name if name.namespace else self.called(name.name)
            case "namespace":
                namespace = member(reference, "name", Name, place)
                return [name for name in self._tools if name.namespace == namespace]
            case "tool_search":
                name = SEARCH
            case _:
                return []
        return [name] if name in self._tools else []

    def _count_scan(self, place: str) -> None:
        if next(self._scans) > _MOST_SCANS:
            raise InvalidRequest(
                f"{place}: the request refers to tools over {_MOST_SCANS:,} times.", field_of(place)
            )

    def _chat_tool(self, name: ToolName) -> Json:
        kind, fields = self._tools[name].kind, self._tools[name].fields
        return {"type": kind, kind: Placed(fields | {"name": self._flat[name]}, fields.place)}

    def _read(self, tool: Json, place: str) -> Iterator[tuple[ToolName, _Tool]]:
        match member(tool, "type", Name, place):
            case "function" | "custom":
                yield ToolName(member(tool, "name", Name, place)), self._own(tool, place)
            case "namespace":
                yield from self._read_namespace(tool, place)
            case "tool_search" if tool.get("execution") == "client":
                about = member(tool, "description", str | None, place) or "Finds more tools."
                fields = {"description": about, "parameters": tool.get("parameters") or _QUERY}
                yield SEARCH, _Tool("function", Placed(fields, place))
            case kind:
                self._hosted[kind] = {"type": kind}

    def _read_namespace(self, group: Json, place: str) -> Iterator[tuple[ToolName, _Tool]]:
        namespace = member(group, "name", Name, place)
        about = member(group, "description", str | None, place)
        for given, at in placed(member(group, "tools", list[Json], place), f"{place}.tools"):
            if given.get("type") not in ("function", "custom"):
                raise unsupported(f"{at}.type", "A namespace holds function and custom tools.")
            tool = self._own(given, at)
            if about:  # once, as it may be long
                own = tool.fields["description"] or ""
                tool.fields["description"] = (
                    f"{own}\n\nAbout the {namespace} tools: {about}".strip()
                )
                about = None
            yield ToolName(member(given, "name", Name, at), namespace), tool

    def _own(self, tool: Json, place: str) -> _Tool:
        if tool.get("async"):
            raise unsupported(f"{place}.async")
        if not DIRECT_CALLS.is_neutral(tool.get("allowed_callers") or ["direct"]):
            raise unsupported(f"{place}.allowed_callers", DIRECT_CALLS.remedy)
        if tool.get("output_schema") is not None:
            self.hints.add("tools.output_schema")
        fields: dict[str, Any] = {"description": member(tool, "description", str | None, place)}
        if tool["type"] == "function":
            fields |= {"parameters": tool.get("parameters"), "strict": tool.get("strict")}
        elif format := member(tool, "format", Json | None, place):
            grammar = Placed(format, f"{place}.format") if format.get("type") == "grammar" else None
            fields["format"] = {"type": format.get("type"), "grammar": grammar}
        is_deferred = bool(member(tool, "defer_loading", bool | None, place))
        return _Tool(tool["type"], Placed(fields, place), is_deferred)
