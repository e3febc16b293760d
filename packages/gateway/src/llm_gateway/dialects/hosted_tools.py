"""Answers the tools that a provider runs or defines, such as web search, in every dialect.

Agents offer these to any server, so one that is only offered is left out. A request that depends on
one is refused: its result cannot be faked.
"""

from typing import Any, NamedTuple

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.places import Kept
from llm_gateway.dialects.rules import unsupported
from llm_proto.errors import InvalidRequest

_OWN_KINDS = ("function", "custom")
# The log names only these, so that no client can fill it.
_FAMILIES = (
    *("advisor", "browser", "code_execution", "code_interpreter", "computer", "file_search"),
    *("image_generation", "mcp", "shell", "tool_search", "wait", "web_fetch", "web_search"),
)


class Offer(NamedTuple):
    """A chat request's `tools` and `tool_choice`, without hosted tools."""

    tools: list[Any]
    choice: Any
    left_out: list[str]  # for the log


def is_hosted(tool: Any) -> bool:
    """Whether an entry of a chat request's `tools`, or a choice of one, is of a hosted kind."""
    match tool:
        case {"type": str(kind)} if kind and kind not in (*_OWN_KINDS, "allowed_tools"):
            return not any(tool.get(own) for own in _OWN_KINDS)
    return False


def without_hosted(tools: list[Any], choice: Any) -> Offer:
    """Leave out the hosted tools, or raise if the request needs one."""
    hosted = list(filter(is_hosted, tools))
    own = [
        Kept(tool, f"tools[{i}]") if isinstance(tool, dict) else tool
        for i, tool in enumerate(tools)
        if not is_hosted(tool)
    ]
    match choice:
        case {"allowed_tools": {"tools": list(listed)} as allowed} if any(map(is_hosted, listed)):
            if not (kept := [tool for tool in listed if not is_hosted(tool)]):
                raise _refusal("tool_choice", listed[0])
            choice = choice | {"allowed_tools": allowed | {"tools": kept}}
        case {"function": {"name": str(name)}}:
            if named := [tool for tool in hosted if tool.get("name") == name]:
                raise _refusal("tool_choice", named[0])
        case _ if is_hosted(choice):
            raise _refusal("tool_choice", choice)
    if hosted and not own and choice != "none":
        raise _refusal("tools", hosted[0])
    return Offer(own, choice, [f"tools.{_family(tool['type'])}" for tool in hosted])


def _family(kind: str) -> str:
    return next(filter(kind.startswith, _FAMILIES), "hosted")


def _refusal(field: str, tool: Json) -> InvalidRequest:
    return unsupported(
        field,
        f"The request depends on {tool['type'][:64]}, a hosted tool, and this server has none. "
        "Give a tool with a schema of its own, which the client runs.",
    )
