"""Translates the tools of a Messages request, and follows how its conversation changes them."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from llm_gateway.dialects.anthropic_schemas import predefined
from llm_gateway.dialects.base import Json
from llm_gateway.dialects.hosted_tools import is_hosted
from llm_gateway.dialects.places import Placed, field_of, relocating
from llm_proto.errors import InvalidRequest
from llm_text import Toolbox

_MOST_DEFINED = 2**23  # characters; each short reference repeats a whole definition


@dataclass(kw_only=True)
class ToolChoice:
    """Which tools the model may or must call."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesTools:
    """A request's tools in the chat form.

    A tool that is found or added later is defined at that point of the conversation, and not in
    the list at its start, so the prompt of the turn before stays a prefix.
    """

    def __init__(self, tools: list[Json]) -> None:
        self._tools = [_chat_tool(tool, f"tools[{i}]") for i, tool in enumerate(tools)]
        self._declared = {_name(tool): tool for tool in self._tools if not is_hosted(tool)}
        self._by_name = dict(self._declared)  # with those that messages define
        self._definitions: dict[str, str] = {}  # of those that the conversation has shown
        self._removed: set[str] = set()
        self._room = _MOST_DEFINED

    def reference(self, name: str) -> str:
        """The text that stands where a tool is found or added."""
        if name not in self._by_name:
            return _unavailable(name)
        self._removed.discard(name)
        if name not in self._definitions:
            with relocating({"tools": (tools := [self._by_name[name]])}):
                (function,) = Toolbox.parse(tools).functions
            self._definitions[name] = f"You can now call this function: {function.definition}"
        self._room -= len(self._definitions[name])
        if self._room < 0:
            raise InvalidRequest(
                f"messages: the tools that they refer to take over {_MOST_DEFINED:,} characters.",
                "messages",
            )
        return self._definitions[name]

    def add(self, definition: Json, place: str) -> str:
        """Take a tool that a message defines, and return the text that stands there."""
        tool = _chat_tool(definition | {"defer_loading": True}, place)
        if is_hosted(tool):
            self._tools.append(tool)
            return ""
        if (known := self._by_name.setdefault(name := _name(tool), tool)) is tool:
            self._tools.append(tool)
        else:
            known["function"] = tool["function"]
        self._definitions.pop(name, None)
        return self.reference(name)

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return _unavailable(name)

    def chat_fields(self, choice: ToolChoice) -> Json:
        """Chat's `tools` and the choice among them, as they are after the whole conversation."""
        # Only a tool of the client can find a deferred one here. With none, list them all.
        lists_all = all(tool["function"].get("defer_loading") for tool in self._by_name.values())
        lists_all |= any(tool["type"].startswith("tool_search") for tool in self._tools)
        for name, tool in self._declared.items():
            if lists_all or (name == choice.name and name not in self._definitions):
                tool["function"]["defer_loading"] = False
        mode = "required" if choice.type == "any" else choice.type
        chosen: Any = {"function": {"name": choice.name}} if mode == "tool" else mode
        if self._removed and mode in ("auto", "required"):
            left = [{"function": {"name": n}} for n in self._by_name if n not in self._removed]
            chosen = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": left}}
        return {
            "tools": self._tools,
            "tool_choice": chosen,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }


def _chat_tool(tool: Json, place: str) -> Json:
    """A tool in the chat form. One that has no schema, and is not predefined, stays as hosted."""
    tool = (predefined(tool.get("type")) or {}) | tool
    if "input_schema" not in tool and is_hosted(tool):
        return {"type": tool["type"], "name": tool.get("name")}
    if not isinstance(tool.get("input_schema"), dict):
        raise InvalidRequest(f"{place}: it needs an input_schema, an object.", field_of(place))
    function = Placed(tool | {"parameters": tool["input_schema"]}, place)
    if examples := tool.get("input_examples"):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        function["description"] = f"{tool.get('description') or ''}\n{shown}".lstrip()
    return {"type": "function", "function": function}


def _name(tool: Json) -> str:
    return str(tool["function"].get("name"))


def _unavailable(name: str) -> str:
    return f"The function {name} is not available."
