"""Finds a model's tool format: the one that reads back a sample call as its template writes it."""

import json
from contextlib import suppress
from typing import NamedTuple

from llm_text.reply_parser import ReplyForm, ReplyParser
from llm_text.template_probe import SAMPLE_CALL, SAMPLE_TOOLS, TemplateProbe
from llm_text.tool_parsers.base import ToolParser
from llm_text.tool_parsers.registry import ALIASES, TOOL_PARSERS, load_tool_parser

_FALLBACK = "hermes"  # the easiest to explain to a model that knows none


class ToolFormat(NamedTuple):
    """A format, and how it was chosen."""

    name: str
    parser: ToolParser
    warning: str | None = None  # unless the template has shown it to be right
    is_foreign: bool = False  # the template writes calls in another, so it must not get the tools


def choose_tool_format(probe: TemplateProbe | None, asked: str = "auto") -> ToolFormat:
    """`asked` is a name of `--tool-call-parser`."""
    asked, reply = ALIASES.get(asked, asked), probe.written_call if probe else None
    parsers = {name: load_tool_parser(name) for name in TOOL_PARSERS}
    fitting = [name for name, parser in parsers.items() if reply and _reads(parser, reply)]
    # Parsers forgive, so several may fit. A grammar needs the one that writes the very same.
    fitting.sort(key=lambda name: parsers[name].write([SAMPLE_CALL]) not in (reply or ""))
    if own := [name for name in fitting if asked in ("auto", name, name.partition(":")[0])]:
        return ToolFormat(own[0], parsers[own[0]])
    if asked != "auto":
        other = (
            f"The chat template writes tool calls as {fitting[0]}, and not as {asked}."
            if fitting
            else None
        )
        return ToolFormat(asked, parsers[asked], other)
    if probe is None:
        return ToolFormat(_FALLBACK, parsers[_FALLBACK])
    source = probe.template.source
    marked = max(parsers, key=lambda name: parsers[name].detect(source))
    problem = "writes tool calls in no known format" if reply else "writes no tool calls"
    if parsers[marked].detect(source):
        name, remedy = marked, f"Its markers suggest {marked}, which is used"
    else:
        name, remedy = _FALLBACK, f"The prompt will ask for the format {_FALLBACK}"
    warning = f"The chat template {problem}. {remedy}; --tool-call-parser chooses another."
    is_foreign = bool(reply) and not parsers[marked].detect(source)
    return ToolFormat(name, parsers[name], warning, is_foreign)


def _reads(parser: ToolParser, reply: str) -> bool:
    calls = ReplyParser(ReplyForm("no", parser, SAMPLE_TOOLS)).feed(reply, True).calls
    with suppress(IndexError, ValueError):
        return (calls[0].name, json.loads(calls[0].arguments)) == SAMPLE_CALL
    return False
