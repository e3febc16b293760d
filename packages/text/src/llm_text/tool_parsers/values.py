"""Reads values as models write them in place of JSON, and passes them on as JSON."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from llm_text.tool_parsers.scanner import Scan, Scanner

Emit = Callable[[str], object]
_MAX_DEPTH = 64
_LITERALS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": ""}
_ESCAPES |= {char: char for char in "\"'\\/"}
_CODE_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = tuple("0123456789abcdefABCDEF")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


@dataclass(frozen=True)
class LiteralReader:
    """Reads Python's literals, JSON, and the like with bare keys and other quotes.

    Each method returns whether what it read was whole. If not, what it has passed on is no JSON.
    """

    raw_quote: str = ""  # a string between two of these has no escapes
    has_loose_quotes: bool = False  # an argument in single quotes may hold them, unescaped
    has_bare_text: bool = True  # keys and strings may lack quotes

    def members(self, scanner: Scanner, emit: Emit, closer: str, depth: int = 0) -> Scan[bool]:
        """Read the pairs of an object, or keyword arguments, whose bracket has been read."""
        emit("{")
        comma = ""
        while not (yield from _take_closer(scanner, closer)):
            key: list[str] = []
            if not (yield from self._string(scanner, key.append)):
                if not self.has_bare_text:
                    return False
                key = [escaped((yield from scanner.take_while(_is_in_key)).strip())]
            yield from scanner.spaces()
            if not (yield from scanner.take(":", "=")):
                return False
            emit(f'{comma}"{"".join(key)}": ')
            if not (yield from self.value(scanner, emit, depth + 1)):
                return False
            comma = ", "
        emit("}")
        return True

    def value(self, scanner: Scanner, emit: Emit, depth: int = 0) -> Scan[bool]:
        yield from scanner.spaces()
        if depth < _MAX_DEPTH and (bracket := (yield from scanner.take(*_CLOSERS))):
            read = self.members if bracket == "{" else self._items
            return (yield from read(scanner, emit, _CLOSERS[bracket], depth))
        if (yield from scanner.peek()) in ("'", '"') or (yield from self._sees_raw_quote(scanner)):
            emit('"')
            if is_whole := (yield from self._string(scanner, emit, is_argument=depth == 1)):
                emit('"')
            return is_whole
        word = (yield from scanner.take_while(lambda char: char not in ",)]}")).strip()
        if not (self.has_bare_text or bare_value(word)):
            return False
        if is_whole := bool(word) and not (scanner.is_cut and not (yield from scanner.peek())):
            emit(bare_value(word) or f'"{escaped(word)}"')
        return is_whole

    def _items(self, scanner: Scanner, emit: Emit, closer: str, depth: int) -> Scan[bool]:
        emit("[")
        comma = ""
        while not (yield from _take_closer(scanner, closer)):
            emit(comma)
            if not (yield from self.value(scanner, emit, depth + 1)):
                return False
            comma = ", "
        emit("]")
        return True

    def _sees_raw_quote(self, scanner: Scanner) -> Scan[bool]:
        return bool(self.raw_quote) and (yield from scanner.sees(self.raw_quote)) is not None

    def _string(self, scanner: Scanner, emit: Emit, is_argument: bool = False) -> Scan[bool]:
        quotes = filter(None, (self.raw_quote, '"""', "'''", '"', "'"))
        if not (quote := (yield from scanner.take(*quotes))):
            return False
        is_loose = is_argument and self.has_loose_quotes and quote == "'"
        ends_here = _is_after_an_argument if is_loose else _is_before_a_sign
        while True:
            if (yield from scanner.take_or_drop(quote)):
                # Some models do not escape a quote, and then no sign follows it.
                if len(quote) > 1 or (yield from ends_here(scanner)):
                    return True
                emit(escaped(quote))
            elif not (char := (yield from scanner.next())):
                return False
            else:
                is_escape = char == "\\" and quote != self.raw_quote
                emit(escaped((yield from _escape(scanner)) if is_escape else char))


def bare_value(word: str) -> str | None:
    """A number or a literal as JSON, if the word is one."""
    return word if _NUMBER.fullmatch(word) else _LITERALS.get(word.lower())


def as_json(text: str, has_bare_text: bool) -> str | None:
    """A whole text as JSON, if it is one value of JSON or Python, other than a bare word."""
    if text[:1] not in (*_CLOSERS, '"', "'"):
        return bare_value(text)
    scanner, pieces = Scanner(), list[str]()
    scanner.add(text, True)

    def read() -> Scan[None]:
        reader = LiteralReader(has_bare_text=has_bare_text)
        if not (yield from reader.value(scanner, pieces.append)) or (yield from scanner.peek()):
            pieces.clear()

    next(read(), None)
    return "".join(pieces) or None


def _is_in_key(char: str) -> bool:
    return char not in ":=,)}"


def _take_closer(scanner: Scanner, closer: str) -> Scan[bool]:
    yield from scanner.take_while(lambda char: char.isspace() or char == ",")
    return bool((yield from scanner.take(closer)))


def _is_before_a_sign(scanner: Scanner) -> Scan[bool]:
    char, _ = yield from _first_but(scanner, str.isspace, 0)
    return char in ",:)]}"


def _is_after_an_argument(scanner: Scanner) -> Scan[bool]:
    """Whether the next keyword comes, or the end of a call within a list of calls."""
    char, ahead = yield from _first_but(scanner, str.isspace, 0)
    if char == ",":
        char, ahead = yield from _first_but(scanner, lambda c: c.isalnum() or c in " \n_-.$", ahead)
        if char == "=":
            return True
    if char == ")":
        char, _ = yield from _first_but(scanner, str.isspace, ahead)
        return char in "],"
    return not char


def _first_but(scanner: Scanner, skips: Callable[[str], bool], ahead: int) -> Scan[tuple[str, int]]:
    """The first character ahead that is not skipped, and how far ahead the next one is."""
    while (char := (yield from scanner.peek(ahead))) and skips(char):
        ahead += 1
    return char, ahead + 1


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
