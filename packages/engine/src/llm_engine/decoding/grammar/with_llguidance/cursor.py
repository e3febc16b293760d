"""Follows JSON byte by byte, to find repeated members and numbers that are out of a range.

It does not check the syntax, which the grammar does. It tells the grammar what it finds by marks.
"""

import enum
import itertools
import json
from bisect import bisect_left
from collections.abc import Callable, Hashable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from llm_engine.decoding.grammar.with_llguidance.vocabulary import Vocabulary
from llm_proto import grammar as marks
from llm_proto.number_range import NumberRange

SPACES, NUMBER_BYTES = b" \n\t", b"0123456789.eE+-"
_NUMBER_STARTS = b"-0123456789"
_LITERALS = {ord(word[0]): word for word in ("true", "false", "null")}
SURE_DIGITS, _ROUNDING = 15, Decimal(2**-53)  # of a double

# Equal JSON values are equal here: a string is bytes, a literal its name, an array a tuple, and
# an object a frozenset of pairs.
Value = Any
Ids = tuple[int, ...]


class Mode(enum.Enum):
    """Where in the text a cursor is."""

    OUTSIDE = enum.auto()  # of any JSON that needs the guard
    BEFORE = enum.auto()  # a key or a value
    AFTER = enum.auto()
    STRING = enum.auto()
    NUMBER = enum.auto()
    LITERAL = enum.auto()


class Frame(NamedTuple):
    """An array or an object that is open."""

    parent: "Frame | None"
    is_object: bool
    is_distinct: bool
    is_recorded: bool  # it, or one around it, is distinct
    twins: tuple[Value, ...]  # values that it must not come to equal, and still could
    members: tuple[Hashable, ...] = ()
    key: bytes | None = None


class Cursor(NamedTuple):
    """A place in the output. It is never changed, so going back costs nothing."""

    mode: Mode = Mode.OUTSIDE
    frame: Frame | None = None
    ids: Ids = ()  # bytes and marks that the grammar has not been fed yet
    # The same as a frame's, for the value to come. In a string or a number they are sorted bytes.
    twins: tuple[Value, ...] = ()
    text: bytes = b""  # of the scalar, so far
    escape: bytes = b""  # that is not whole yet
    is_endless: bool = False  # the string can always go on
    ranges: Ids = ()  # that the number may be in. Then its text is held back from `ids`.

    @property
    def is_at_risk(self) -> bool:
        """Whether all that may follow could end in a repeat."""
        if self.mode in (Mode.BEFORE, Mode.AFTER) and self.frame and self.frame.twins:
            return True
        return bool(self.twins) and not self.is_endless


class JsonReader:
    """Moves cursors. `takes` says whether the grammar allows some ids next."""

    def __init__(
        self, vocabulary: Vocabulary, ranges: list[NumberRange], takes: Callable[[Ids], bool]
    ) -> None:
        self._first_byte, self._marks = vocabulary.first_byte, vocabulary.marks
        self._ranges, self._takes = ranges, takes

    def read(self, cursor: Cursor | None, text: bytes) -> Cursor | None:
        for byte in text:
            cursor = cursor and self.step(cursor, byte)
        return cursor

    def step(self, cursor: Cursor, byte: int) -> Cursor | None:
        """The place after a byte, or None if it repeats a key."""
        mode, frame, ids = cursor[:3]
        if mode is Mode.NUMBER:
            if byte in NUMBER_BYTES:
                return self._digit(cursor, byte)
            return self.step(self.end_number(cursor), byte)
        more = (*ids, self._first_byte + byte)
        if mode is Mode.STRING:
            return self._char(cursor, byte, more)
        if mode is Mode.LITERAL:
            word = _LITERALS[cursor.text[0]]
            if len(cursor.text) + 1 == len(word):
                return self._end_value(frame, word, more)
            return cursor._replace(ids=more, text=cursor.text + bytes([byte]))
        if mode is Mode.OUTSIDE:
            may_begin = byte in b"[{" or byte in _NUMBER_STARTS
            if not (may_begin and self.allows(ids, marks.JSON_BEGINS)):
                return Cursor(ids=more)
        elif byte in SPACES:
            return Cursor(mode, frame, more, cursor.twins)
        elif frame and byte in b"]}":
            whole = frozenset(frame.members) if frame.is_object else frame.members
            return self._end_value(frame.parent, whole, more)
        elif frame and byte in b",:":
            return Cursor(Mode.BEFORE, frame, more, _next_twins(frame))
        return self._begin(cursor, byte, more)

    def allows(self, ids: Ids, mark: str) -> bool:
        return self._takes((*ids, self._marks[mark]))

    def is_possible(self, cursor: Cursor) -> bool:
        """Whether the grammar allows the way to a place, and a number there can be in a range."""
        if not cursor.ranges:
            return self._takes(cursor.ids)
        if any(self._ranges[i].may_begin(cursor.text) for i in cursor.ranges):
            return True
        return self._takes(self.with_number(cursor, cursor.ranges))

    def in_number(self, cursor: Cursor) -> Cursor | None:
        """The number that a digit would go on with, or begin. None if it would be just text."""
        mode, frame, ids, twins = cursor[:4]
        if mode is Mode.NUMBER:
            return cursor
        if mode is Mode.OUTSIDE and not self.allows(ids, marks.JSON_BEGINS):
            return None
        ranges = tuple(i for i in range(len(self._ranges)) if self.allows(ids, marks.in_range(i)))
        alike = _spellings(tuple([twin for twin in twins if type(twin) in (int, float)]))
        return Cursor(Mode.NUMBER, frame, ids, alike, ranges=ranges)

    def with_number(self, cursor: Cursor, missed: Ids = ()) -> Ids:
        """The cursor's ids, and then the number that it holds back, marked as missing ranges."""
        held = cursor.text if cursor.ranges else b""
        outside = (self._marks[marks.not_in_range(i)] for i in missed)
        return (*cursor.ids, *outside, *(self._first_byte + byte for byte in held))

    def end_number(self, cursor: Cursor) -> Cursor:
        missed = tuple(i for i in cursor.ranges if not self._ranges[i].is_written(cursor.text))
        try:
            value = json.loads(cursor.text)
        except ValueError:  # the grammar will not let it end here, or it has thousands of digits
            value = cursor.text.decode()
        return self._end_value(cursor.frame, value, self.with_number(cursor, missed))

    def _begin(self, cursor: Cursor, byte: int, more: Ids) -> Cursor:
        _, frame, ids, twins = cursor[:4]

        def only(kind: type) -> tuple[Value, ...]:
            return tuple([twin for twin in twins if type(twin) is kind])

        if byte == ord('"'):
            is_endless = bool(twins) and self.allows(ids, marks.ENDLESS_STRING)
            return Cursor(
                Mode.STRING, frame, more, tuple(sorted(only(bytes))), is_endless=is_endless
            )
        if byte in b"[{":
            is_object, is_distinct = byte == ord("{"), self.allows(more, marks.MEMBERS_DIFFER)
            is_recorded = is_distinct or bool(frame and frame.is_recorded)
            alike = only(frozenset if is_object else tuple)
            inner = Frame(frame, is_object, is_distinct, is_recorded, alike)
            return Cursor(Mode.BEFORE, inner, more, _next_twins(inner))
        if byte in _NUMBER_STARTS and (number := self.in_number(cursor)):
            return self._digit(number, byte)
        if byte in _LITERALS:
            alike = (_LITERALS[byte],) * (_LITERALS[byte] in only(str))
            return Cursor(Mode.LITERAL, frame, more, alike, bytes([byte]))
        return Cursor(ids=more)  # it was no JSON after all

    def _digit(self, cursor: Cursor, byte: int) -> Cursor:
        _, frame, ids, twins, text = cursor[:5]
        text += bytes([byte])
        twins = twins and _starting_with(twins, significant_digits(text)[:SURE_DIGITS])
        ids = ids if cursor.ranges else (*ids, self._first_byte + byte)
        return Cursor(Mode.NUMBER, frame, ids, twins, text, ranges=cursor.ranges)

    def _char(self, cursor: Cursor, byte: int, ids: Ids) -> Cursor | None:
        _, frame, _, twins, text, escape, is_endless, _ = cursor
        if escape or byte == ord("\\"):
            escape += bytes([byte])
            is_pair = escape[2:4].lower() in (b"d8", b"d9", b"da", b"db")
            if len(escape) < (12 if is_pair else 6 if escape[1:2] == b"u" else 2):
                return Cursor(Mode.STRING, frame, ids, twins, text, escape, is_endless)
            try:
                text += json.loads(b'"%s"' % escape).encode()
            except ValueError:
                return Cursor(ids=ids)
        elif byte != ord('"'):
            text += bytes([byte])
        elif frame and frame.is_object and frame.key is None:
            return _end_key(frame, text, ids)
        else:
            return self._end_value(frame, text, ids)
        twins = twins and _starting_with(twins, text)
        return Cursor(Mode.STRING, frame, ids, twins, text, b"", is_endless)

    def _end_value(self, frame: Frame | None, value: Value, ids: Ids) -> Cursor:
        if frame is None:
            return Cursor(ids=ids)
        parent, is_object, is_distinct, is_recorded, twins, members, key = frame
        if is_object:
            value = key, value
            twins = tuple(twin for twin in twins if value in twin)
        else:
            twins = tuple(t for t in twins if t[len(members) : len(members) + 1] == (value,))
            if is_distinct and value in members:
                ids = (*ids, self._marks[marks.REPEATED])
        members = (*members, value) if is_recorded else ()
        return Cursor(
            Mode.AFTER, Frame(parent, is_object, is_distinct, is_recorded, twins, members), ids
        )


def _end_key(frame: Frame, key: bytes, ids: Ids) -> Cursor | None:
    if key in _keys(frame.members):
        return None
    twins = tuple(twin for twin in frame.twins if key in _keys(twin))
    return Cursor(Mode.AFTER, frame._replace(twins=twins, key=key), ids)


def _keys(pairs: Any) -> list[bytes]:
    return [key for key, _ in pairs]


def _next_twins(frame: Frame) -> tuple[Value, ...]:
    """What the next key or value would have to be, for there to be a repeat."""
    if not frame.is_object:
        index = len(frame.members)
        inherited = (twin[index] for twin in frame.twins if index < len(twin))
        return (*(frame.members if frame.is_distinct else ()), *inherited)
    if frame.key is None:
        return tuple({key for pairs in (frame.members, *frame.twins) for key in _keys(pairs)})
    return tuple({value for twin in frame.twins for key, value in twin if key == frame.key})


def _starting_with(texts: tuple[bytes, ...], prefix: bytes) -> tuple[bytes, ...]:
    return texts[bisect_left(texts, prefix) : bisect_left(texts, prefix + b"\xff")]


@lru_cache(64)
def _spellings(numbers: tuple[float, ...]) -> tuple[bytes, ...]:
    """The first digits of whatever equals one of some numbers, wherever its point may be."""
    return tuple(sorted(itertools.chain.from_iterable(map(_first_digits, numbers))))


@lru_cache(2**14, typed=True)
def _first_digits(number: float) -> set[bytes]:
    """Also of what lies just below or above, and is rounded: 0.99999999999999999 is read as 1."""
    exact = Decimal(number)
    near = (exact, exact * (1 - _ROUNDING), exact * (1 + _ROUNDING))
    return {
        significant_digits(f"{one:f}".encode()).ljust(SURE_DIGITS, b"0")[:SURE_DIGITS]
        for one in near
    }


def significant_digits(written: bytes) -> bytes:
    return written.lower().partition(b"e")[0].replace(b".", b"").lstrip(b"-0")
