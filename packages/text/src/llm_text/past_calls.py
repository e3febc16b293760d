"""Puts the earlier tool calls of a conversation, and their results, as a template needs them."""

import json
from contextlib import suppress
from typing import Any

from llm_proto.errors import InvalidRequest
from llm_proto.validation.nesting import check_nesting
from llm_text.template_probe import TemplateProbe
from llm_text.tool_format import ToolFormat
from llm_text.tools import CUSTOM_INPUT
from llm_text.turns import Message


class PastCalls:
    """Goes through one conversation. What the template would drop is written into the text."""

    def __init__(self, probe: TemplateProbe, format: ToolFormat) -> None:
        self._probe, self._parser = probe, format.parser
        self._writes_calls = probe.written_call is not None and not format.is_foreign
        self._keeps_results = probe.keeps_results and not format.is_foreign
        self._known: dict[str, tuple[str, str]] = {}  # by a call's id: its name, and its new id
        self._count = 0

    def rewrite(self, messages: list[Message]) -> list[Message]:
        rewritten = [self._message(m, f"messages[{i}]") for i, m in enumerate(messages)]
        if not self._writes_calls:
            return rewritten
        probe = self._probe
        if not probe.keeps_stray_results:
            rewritten = _results_after_calls(rewritten)
        if not probe.writes_several_calls:
            rewritten = _one_call_a_turn(rewritten)
        if probe.call_style.has_null_content or not probe.keeps_text_before_calls:
            empty = None if probe.call_style.has_null_content else ""
            rewritten = [part for message in rewritten for part in _text_apart(message, empty)]
        return rewritten

    def _message(self, message: Message, place: str) -> Message:
        if message["role"] == "tool":
            if not self._keeps_results:
                return _as_text(message)
            if "tool_call_id" not in message:
                return message
            given = str(message["tool_call_id"])
            if given not in self._known:
                return message | {"tool_call_id": self._parser.template_call_id(given, "", 0)}
            name, call_id = self._known[given]
            return {"name": name} | message | {"tool_call_id": call_id}
        if not (listed := message.pop("tool_calls", None)):
            return message
        listed = listed if isinstance(listed, list) else [None]
        calls = [_read_call(call, f"{place}.tool_calls[{i}]") for i, call in enumerate(listed)]
        if not self._writes_calls:
            message["content"] = f"{message['content']}\n{self._parser.write(calls)}".lstrip()
            return message
        message["tool_calls"] = [
            self._call(str(call.get("id", "")), *read)
            for call, read in zip(listed, calls, strict=True)
        ]
        if (
            message["content"]
            and message.get("thinking")
            and not self._probe.takes_text_beside_thought
        ):
            message |= {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
        return message

    def _call(self, given_id: str, name: str, arguments: Any) -> Message:
        call_id = self._parser.template_call_id(given_id, name, self._count)
        self._known[given_id], self._count = (name, call_id), self._count + 1
        if self._probe.call_style.has_text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not (isinstance(arguments, dict) or self._probe.takes_broken_arguments):
            arguments = {"arguments": arguments}
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }


def _as_text(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _results_after_calls(messages: list[Message]) -> list[Message]:
    """Put each result straight after the turn of its call. One with no call becomes text."""
    runs: list[list[Message]] = []  # each is a message, and the results of its calls
    run_of: dict[str, list[Message]] = {}
    unanswered: dict[str, str] = {}  # the names of the last turn's calls, by their ids
    for message in messages:
        if message["role"] != "tool":
            runs.append([message])
            unanswered = {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())}
            run_of |= dict.fromkeys(unanswered, runs[-1])
            continue
        if message.get("tool_call_id") not in run_of and unanswered:
            call_id, name = next(iter(unanswered.items()))
            message = {"name": name} | message | {"tool_call_id": call_id}
        if (answered := message.get("tool_call_id")) in run_of:
            run_of[answered].append(message)
            unanswered.pop(answered, None)
        else:
            runs.append([_as_text(message)])
    return [message for run in runs for message in run]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, which its result follows."""
    turns, at = list[Message](), 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results: dict[Any, list[Message]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at].get("tool_call_id"), []).append(messages[at])
            at += 1
        for i, call in enumerate(calls):
            turns.append(
                (message if i == 0 else {"role": "assistant", "content": ""})
                | {"tool_calls": [call]}
            )
            turns += results.pop(call["id"], [])
        turns += (result for unmatched in results.values() for result in unmatched)
    return turns


def _text_apart(message: Message, empty: str | None) -> list[Message]:
    """For a template that would drop or misplace one of a turn's text and its calls."""
    if "tool_calls" not in message:
        return [message]
    said = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
    return [*said, message | {"content": empty}]


def _read_call(call: Any, place: str) -> tuple[str, Any]:
    """A past call's name and arguments. A model may write invalid JSON, and that stays text."""
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments: Any = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(ValueError):
                    check_nesting(arguments)
                    parsed = json.loads(arguments)
                    # An escape may be half of a surrogate pair, which no prompt can hold.
                    json.dumps(parsed, ensure_ascii=False).encode()
                    arguments = parsed
            return name, arguments
        case {"custom": {"name": str(name), "input": str(text)}}:
            return name, {CUSTOM_INPUT: text}
    raise InvalidRequest(f"{place}: expected a function with a name and arguments.", "messages")
