"""Translates the content of Responses' messages and tool outputs."""

import base64
import re
from contextlib import suppress
from typing import Any

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.chat_messages import text_part
from llm_gateway.dialects.media_parts import (
    OTHER_PARTS_REFUSED,
    RESPONSES_MEDIA,
    from_responses_part,
)
from llm_gateway.dialects.responses.members import member, placed
from llm_gateway.dialects.rules import unsupported

_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/(?:json|xml|yaml))[^,]*;base64,")


def chat_content(item: Json, key: str, place: str, is_result: bool = False) -> str | list[Any]:
    """The text or parts under `key`, as a chat message's content.

    In a tool's result nothing is refused: the chat form puts a note for what a model cannot read.
    """
    content = member(item, key, str | list[Json], place)
    if isinstance(content, str):
        return content
    return [_part(part, at, is_result) for part, at in placed(content, f"{place}.{key}")]


def _part(part: Json, place: str, is_result: bool) -> Any:
    kind = member(part, "type", str, place)
    if kind in (*_TEXTS, "refusal"):
        return text_part(member(part, "refusal" if kind == "refusal" else "text", str, place))
    if kind == "input_file" and (text := _text_of_file(part)) is not None:
        return text_part(text)
    if not is_result and kind not in RESPONSES_MEDIA:
        raise unsupported(f"{place}.type", f"It is {kind[:64]}. {OTHER_PARTS_REFUSED}")
    if not is_result and part.get("file_id"):
        raise unsupported(f"{place}.file_id", "Send the image as image_url.")
    return from_responses_part(part, place)


def _text_of_file(part: Json) -> str | None:
    """A file's name and text, if it is plain text that came with the request."""
    data, name = part.get("file_data"), part.get("filename")
    if isinstance(data, str) and (header := _TEXT_FILE.match(data)):
        with suppress(ValueError):
            text = base64.b64decode(data[header.end() :], validate=True).decode("utf-8-sig")
            return f"{name}:\n{text}" if name else text
    return None
