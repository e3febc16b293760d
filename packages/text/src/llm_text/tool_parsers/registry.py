"""The tool parsers, by name.

The gateway reads its flags before its slow imports, so this module imports no parser until one
is asked for.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

# By vLLM's names.
TOOL_PARSERS = {
    "hermes": "llm_text.tool_parsers.json_calls:HERMES",
    "llama3_json": "llm_text.tool_parsers.json_calls:LLAMA3_JSON",
    "mistral": "llm_text.tool_parsers.json_calls:MISTRAL",
    "granite": "llm_text.tool_parsers.json_calls:GRANITE",
}
_FALLBACK = "hermes"  # the easiest to explain to a model that knows none

if TYPE_CHECKING:
    from llm_text.tool_parsers.base import ToolParser

    ToolParserChoice = str
else:
    ToolParserChoice = Literal["auto", *TOOL_PARSERS]  # of --tool-call-parser


def load_tool_parser(name: str) -> "ToolParser":
    parser: ToolParser = resolve_name(TOOL_PARSERS[name])
    return parser


def detect_tool_parser(template: str) -> "ToolParser":
    """The parser that a chat template's source matches best."""
    best = max(map(load_tool_parser, TOOL_PARSERS), key=lambda parser: parser.detect(template))
    return best if best.detect(template) else load_tool_parser(_FALLBACK)
