"""Reads values as models write them, and passes them on as JSON."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from llm_text.tool_parsers.scanner import Scan, Scanner

Emit = Callable[[str], object]
_MAX_DEPTH = 64
_LITERALS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": ""}
_ESCAPES |= {char: char for char in "\"'\\/"}
_CODE_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """Text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_json_string(scanner: Scanner, emit: Emit) -> Scan[None]:
    """Pass on the text of a string whose opening quote has been read."""
    while (char := (yield from scanner.next())) not in ('"', ""):
        emit((yield from _escape(scanner)) if char == "\\" else char)


def _escape(scanner: Scanner) -> Scan[str]:
    """What follows a backslash, in JSON or Python. As in Python, an unknown escape stays."""
    letter = yield from scanner.next()
    if letter not in _CODE_DIGITS:
        return _ESCAPES.get(letter, f"\\{letter}")
    digits = ""
    while len(digits) < _CODE_DIGITS[letter] and (digit := (yield from scanner.take(*_HEX))):
        digits += digit
    if len(digits) < _CODE_DIGITS[letter] or (point := int(digits, 16)) > 0x10FFFF:
        return f"\\{letter}{digits}"
    if 0xD800 <= point < 0xDC00 and (yield from scanner.take("\\u")):
        low = ""
        while len(low) < 4 and (digit := (yield from scanner.take(*_HEX))):
            low += digit
        if 0xDC00 <= int(low or "0", 16) < 0xE000:
            return chr(0x10000 + ((point - 0xD800) << 10) + int(low, 16) - 0xDC00)
    return "\ufffd" if 0xD800 <= point < 0xE000 else chr(point)


_HEX = tuple("0123456789abcdefABCDEF")
