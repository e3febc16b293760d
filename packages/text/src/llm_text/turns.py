"""Rearranges a conversation's turns for chat templates that take only some orders of roles."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]


class SystemSupport(NamedTuple):
    """Which system messages a template can be given."""

    first: bool = True
    second: bool = True  # straight after the first
    later: bool = True  # after a message of another role


def leading_system(messages: Sequence[Message]) -> int:
    """The number of system messages at the start."""
    return next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))


def place_system(messages: Sequence[Message], takes: SystemSupport) -> list[Message]:
    """Join the system messages that the template cannot take, or make them the user's words."""
    count = leading_system(messages)
    head, rest = list(messages[:count]), list(messages[count:])
    if not (takes.first and takes.later):
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    if not head or (takes.first and takes.second):
        return head + rest
    if takes.first:
        return [_joined(head), *rest]
    asked = int(bool(rest) and rest[0]["role"] == "user")
    return [_joined(head + rest[:asked]) | {"role": "user"}, *rest[asked:]]


def alternating(messages: Sequence[Message], answers_results: bool) -> list[Message]:
    """Rearrange turns so that the user speaks first, and neither side twice running.

    Empty turns fill the gaps. With `answers_results` the assistant must speak between calls or
    their results and the user.
    """
    turns: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        last = turns[-1] if turns else {"role": "system"}
        if role == "assistant" and last["role"] in ("system", "developer"):
            turns.append({"role": "user", "content": ""})
        if role == "user" and answers_results and (last["role"] == "tool" or "tool_calls" in last):
            turns.append({"role": "assistant", "content": ""})
        neighbours = list(run)
        turns += neighbours if role == "tool" else [_joined(neighbours)]
    return turns


def without_empty_replies(messages: Sequence[Message]) -> list[Message]:
    return [m for m in messages if m["role"] != "assistant" or m["content"] or "tool_calls" in m]


def _joined(messages: Sequence[Message]) -> Message:
    joined = {key: value for message in messages for key, value in message.items()}
    joined["content"] = "\n\n".join(m["content"] for m in messages if m["content"])
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for m in messages for call in m.get("tool_calls", ())]
    return joined
