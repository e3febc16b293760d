"""Parses a regular expression into a tree.

Python's parser is private, and this is the only module that uses it.
"""

import re
from dataclasses import dataclass, field
from re import _constants as codes  # type: ignore[attr-defined]
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal, NamedTuple

from llm_text.grammar.combine import Unenforceable


@dataclass(frozen=True)
class Node:
    """A part of an expression."""

    # The lengths of its shortest and longest match. With no bound, that is at least 2**32 - 1.
    width: tuple[int, int] = field(default=(1, 1), kw_only=True, compare=False)


@dataclass(frozen=True)
class Char(Node):
    """One character, by its code point."""

    point: int


class Category(NamedTuple):
    r"""A shorthand such as `\d` or `\W`."""

    name: str  # digit, space or word
    negated: bool


@dataclass(frozen=True)
class CharClass(Node):
    """Any one character of some ranges and categories. A dot is the negation of none."""

    members: tuple[tuple[int, int] | Category, ...]  # a range includes both ends
    negated: bool = False


@dataclass(frozen=True)
class Anchor(Node):
    """A position: the start or end of the text, or a word boundary or the lack of one."""

    place: Literal["start", "end", "word"]


@dataclass(frozen=True)
class Group(Node):
    """A sequence of nodes, which is in parentheses or is the whole expression."""

    body: tuple[Node, ...]
    ignores_case: bool = False


@dataclass(frozen=True)
class Alternation(Node):
    """Any one of several sequences."""

    branches: tuple[tuple[Node, ...], ...]


@dataclass(frozen=True)
class Repeat(Node):
    """A sequence that is repeated, greedily or lazily."""

    low: int
    high: int | None
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Unsupported(Node):
    """A lookaround, a backreference, a conditional, an atomic group or a possessive repeat."""


_ANCHORS: dict[Any, Literal["start", "end"]] = {
    codes.AT_BEGINNING: "start",
    codes.AT_BEGINNING_STRING: "start",
    codes.AT_END: "end",
    codes.AT_END_STRING: "end",
}
_CATEGORIES = {
    codes.CATEGORY_DIGIT: Category("digit", False),
    codes.CATEGORY_NOT_DIGIT: Category("digit", True),
    codes.CATEGORY_SPACE: Category("space", False),
    codes.CATEGORY_NOT_SPACE: Category("space", True),
    codes.CATEGORY_WORD: Category("word", False),
    codes.CATEGORY_NOT_WORD: Category("word", True),
}


def parse_regex(source: str) -> Group:
    """Parse an expression in Python's syntax, or raise `Unenforceable`."""
    try:
        tree = _parser.parse(source)
    except (re.error, ValueError, RecursionError, OverflowError) as error:
        raise Unenforceable("pattern", f"it is invalid or not supported ({error})") from None
    try:
        return Group(_nodes(tree), bool(tree.state.flags & re.IGNORECASE), width=tree.getwidth())
    except RecursionError:
        raise Unenforceable("pattern", "it is nested too deeply") from None


def _nodes(tree: Any) -> tuple[Node, ...]:
    return tuple(
        _node(code, value, _parser.SubPattern(tree.state, [(code, value)]).getwidth())
        for code, value in tree
    )


def _node(code: Any, value: Any, width: tuple[int, int]) -> Node:
    match code:
        case codes.LITERAL:
            return Char(value)
        case codes.NOT_LITERAL:
            return CharClass(((value, value),), negated=True)
        case codes.ANY:
            return CharClass((), negated=True)
        case codes.IN:
            negated = value[0][0] is codes.NEGATE
            return CharClass(tuple(_member(*item) for item in value[negated:]), negated)
        case codes.AT:
            return Anchor(_ANCHORS.get(value, "word"), width=width)
        case codes.SUBPATTERN:
            _, added_flags, _, body = value
            return Group(_nodes(body), bool(added_flags & re.IGNORECASE), width=width)
        case codes.BRANCH:
            return Alternation(tuple(map(_nodes, value[1])), width=width)
        case codes.MAX_REPEAT | codes.MIN_REPEAT:
            low, high, body = value
            return Repeat(low, None if high == codes.MAXREPEAT else high, _nodes(body), width=width)
    return Unsupported(width=width)


def _member(code: Any, value: Any) -> tuple[int, int] | Category:
    if code is codes.CATEGORY:
        return _CATEGORIES[value]
    return value if code is codes.RANGE else (value, value)
