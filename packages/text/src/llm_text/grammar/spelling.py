"""Regular expressions, in llguidance's syntax, for the ways in which JSON spells characters."""

import re
from functools import lru_cache

from llm_text.grammar.regex import tree
from llm_text.grammar.regex.derivatives import has_char
from llm_text.grammar.regex.tree import Ranges

_SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r"}
_SHORT_ESCAPES["\t"] = "t"
_NEVER_RAW = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
# Where a string is constrained, no other printable ASCII is written as \u00XX. No encoder does so.
_CODED_ASCII = "\"&'<>"
_NEVER_CODED = tuple((c, c) for c in range(0x20, 0x7F) if chr(c) not in _CODED_ASCII)
_EITHER_CASE = str.maketrans({letter: f"[{letter}{letter.upper()}]" for letter in "abcdef"})
HAS_ONE_SPELLING = re.compile(r"[ !#-%(-.0-;=?-\[\]-~]*")
ANY_JSON_CHAR = (
    r'[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
)


def char_class(ranges: Ranges) -> str:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _char(ranges[0][0])
    members = (_char(low) if low == high else f"{_char(low)}-{_char(high)}" for low, high in ranges)
    return f"[{''.join(members)}]"


@lru_cache(1024)
def json_char(ranges: Ranges) -> str:
    """One of some characters within a JSON string: as it is, or by any escape."""
    raw, coded = (_without(ranges, barred) for barred in (_NEVER_RAW, _NEVER_CODED))
    options = [char_class(raw)] if raw else []
    if letters := [e for char, e in _SHORT_ESCAPES.items() if has_char(ranges, ord(char))]:
        options.append(r"\\" + char_class(tree.merged((ord(e), ord(e)) for e in letters)))
    if codes := [code for low, high in coded for code in _codes(low, high)]:
        options.append(rf"\\u({'|'.join(codes)})")
    return f"({'|'.join(options)})" if len(options) > 1 else options[0]


def json_text(text: str) -> str:
    return "".join(map(_json_letter, text))


@lru_cache(8192)
def _json_letter(char: str) -> str:
    """`json_char` for one character. An enum in Chinese has thousands, so it takes a short way."""
    if char.isascii():
        return json_char(((ord(char), ord(char)),))
    units = char.encode("utf-16-be").hex(" ", 2).split()
    coded = "".join(rf"\\u{unit.translate(_EITHER_CASE)}" for unit in units)
    return f"({_char(ord(char))}|{coded})"


def between(low: int, high: int, width: int, base: int = 10) -> str:
    """The numerals of `width` digits from `low` to `high`."""
    unit = base ** (width - 1)
    if low == 0 and high == unit * base - 1:
        return _digits(0, base - 1) + (f"{{{width}}}" if width > 1 else "")
    (first, low), (last, high) = divmod(low, unit), divmod(high, unit)
    if width == 1:
        return _digits(first, last)
    if first == last:
        return _digits(first, first) + between(low, high, width - 1, base)
    options = []
    if low:
        options.append(_digits(first, first) + between(low, unit - 1, width - 1, base))
        first += 1
    if high < unit - 1:
        options.append(_digits(last, last) + between(0, high, width - 1, base))
        last -= 1
    if first <= last:
        options.append(_digits(first, last) + between(0, unit - 1, width - 1, base))
    return f"({'|'.join(options)})"


def _digits(first: int, last: int) -> str:
    digits = "0123456789abcdef"[first : last + 1]
    letters = digits.lstrip("0123456789")
    runs = digits.removesuffix(letters), letters, letters.upper()
    members = "".join(run if len(run) < 4 else f"{run[0]}-{run[-1]}" for run in runs)
    return members if len(members) == 1 else f"[{members}]"


def _codes(low: int, high: int) -> list[str]:
    r"""What follows `\u` for a range of characters. Beyond U+FFFF it is a surrogate pair."""
    codes = [between(low, min(high, 0xFFFF), 4, 16)] if low <= 0xFFFF else []
    start, end = max(low - 0x10000, 0), high - 0xFFFF
    while start < end:
        lead, first = divmod(start, 1024)
        leads = (end - start) // 1024 if first == 0 else 0  # that take every trailing half
        stop = start + 1024 * leads if leads else min(end, (lead + 1) * 1024)
        leading = between(0xD800 + lead, 0xD800 + (stop - 1) // 1024, 4, 16)
        codes.append(rf"{leading}\\u{between(0xDC00 + first, 0xDC00 + (stop - 1) % 1024, 4, 16)}")
        start = stop
    return codes


def _without(ranges: Ranges, barred: Ranges) -> Ranges:
    return tree.inverse([*tree.inverse(ranges), *barred])


def _char(point: int) -> str:
    return chr(point) if point < 0x80 and chr(point).isalnum() else f"\\x{{{point:x}}}"
