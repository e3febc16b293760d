"""gpt-oss's format, in which a reply is messages, and a header says what each of them is."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llm_text.grammar import formats
from llm_text.grammar.formats import Format
from llm_text.reasoning import Reasoning
from llm_text.tool_parsers.base import ToolParser
from llm_text.tool_parsers.reply import ReplyBuilder
from llm_text.tool_parsers.scanner import Scan, Scanner
from llm_text.tools import Toolbox

_START, _CHANNEL, _MESSAGE, _END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
_STOPS = ("<|call|>", "<|return|>")
# The recipient may come before the channel or after it.
_CALL_HEADERS = (
    f"{_CHANNEL}commentary to=functions.{{}} <|constrain|>json{_MESSAGE}",
    f" to=functions.{{}}{_CHANNEL}commentary json{_MESSAGE}",
    f" to=functions.{{}}{_CHANNEL}commentary <|constrain|>json{_MESSAGE}",
    f"{_CHANNEL}commentary to=functions.{{}}<|constrain|>json{_MESSAGE}",
)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_LONGEST_HEADER = 512


@dataclass(frozen=True, kw_only=True)
class HarmonyParser(ToolParser):
    """A message to a recipient is a call, one on `analysis` is reasoning, and any other text."""

    def has_markup(self, tools: Toolbox) -> bool:
        return True

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = (_CALL_HEADERS[1].format(n) + json.dumps(a, ensure_ascii=False) for n, a in calls)
        return f"<|call|>{_START}".join(written)

    def grammar(self, tools: Toolbox, answer: Format | None) -> Format | None:
        must_call, may_call = tools.choice == "required", tools.choice != "none"
        if answer is None and not must_call and not (may_call and tools.limits_calls):
            return None
        calls = [
            {
                "type": "tag",
                "begin": [h.format(name) for h in _CALL_HEADERS],
                "content": c,
                "end": "",
            }
            for name, c in (tools.arguments() if may_call else ())
        ]
        text = {"type": "any_text", "excludes": [_END, _CHANNEL, "<|start|>"]}
        final = formats.sequence(formats.text(f"{_CHANNEL}final{_MESSAGE}"), answer or text)
        channels = ["analysis"] if must_call or answer else ["analysis", "commentary"]
        earlier = (
            {"type": "tag", "begin": _CHANNEL + c + _MESSAGE, "content": text, "end": _END + _START}
            for c in channels
        )
        last = calls if must_call else [*calls, final]
        return formats.sequence(*map(formats.optional, earlier), formats.either(*last))

    def parse(self, scanner: Scanner, reply: ReplyBuilder) -> Scan[None]:
        while (header := (yield from _header(scanner))) is not None:
            emit = _destination(header, reply)
            if _RECIPIENT.search(header) and (yield from scanner.peek()) == "{":
                reply.is_in_call &= not (yield from scanner.json_value(emit))  # it may hold markers
            while not (end := (yield from scanner.take_or_drop(_END, *_STOPS))):
                if not (char := (yield from scanner.next())):
                    break
                emit(char)
            reply.is_in_call &= not end and scanner.is_cut


def _header(scanner: Scanner) -> Scan[str | None]:
    """Read a message's header. It is empty if there is none, and None at the end of the reply."""
    scanner.mark()
    header = yield from scanner.take(_START, _CHANNEL, " to=")
    while 0 < len(header) < _LONGEST_HEADER and not header.endswith(_MESSAGE):
        if not (char := (yield from scanner.next())):
            if scanner.is_cut or "<|" in header:
                return None
            break
        header += char
    if header.endswith(_MESSAGE):
        scanner.commit()
        return header
    scanner.rewind()
    return None if scanner.drop_if_cut() or not (yield from scanner.peek()) else ""


def _destination(header: str, reply: ReplyBuilder) -> Callable[[str], None]:
    def reason(char: str) -> None:
        reply.delta.reasoning += char

    def say(char: str) -> None:
        reply.delta.text += char

    if (recipient := _RECIPIENT.search(header)) and reply.tools.choice != "none":
        return reply.begin_call(recipient[1])
    return reason if recipient or f"{_CHANNEL}analysis" in header else say


HARMONY = HarmonyParser(
    signs=(_CHANNEL, _MESSAGE, "<|start|>"),
    start_markers=(_CHANNEL,),
    inner_markers=("<|start|>", "<|constrain|>", _END),
    end_markers=(_MESSAGE,),
    stop_markers=_STOPS,
    reasoning=Reasoning(f"{_CHANNEL}analysis{_MESSAGE}", _END),
)
