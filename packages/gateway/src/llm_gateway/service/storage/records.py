"""The stored format, which is the same in every backend.

A response's record has three parts: its reply, its input items and its `Turn`. A conversation's has
its own object, and then a part for each item. A part is the format's version in one byte, a CRC-32
in four, and JSON.
"""

import zlib
from typing import Any

import msgspec

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.json_text import json_pieces

FORMAT_VERSION = 1
REPLY, INPUT, TURN = range(3)
_HEADER_BYTES = 5


class UnreadableRecord(Exception):
    """Raised for a part that is damaged, or of a version that is not known."""


class Turn(msgspec.Struct):
    """A response's output items, and where the items before its own input are.

    Those are never copied, so a chain takes space in proportion to its length.
    """

    output: list[Json]
    earlier: list[str] = []  # the nearest responses before it, oldest first
    conversation: tuple[str, str] | None = None  # its id, and that of its last item at the time


def pack(value: object) -> bytes:
    text = b"".join(json_pieces(value))
    return bytes([FORMAT_VERSION]) + zlib.crc32(text).to_bytes(4) + text


def json_in(part: bytes) -> bytes:
    if part and part[0] != FORMAT_VERSION:
        raise UnreadableRecord(
            f"its format has version {part[0]}, and this gateway reads only {FORMAT_VERSION}"
        )
    text = part[_HEADER_BYTES:]
    if zlib.crc32(text).to_bytes(4) != part[1:_HEADER_BYTES]:
        raise UnreadableRecord("it is damaged")
    return text


def unpack(part: bytes, kind: Any = Any) -> Any:
    return msgspec.json.decode(json_in(part), type=kind)
