"""Rewrites the regular expression of a JSON string so that it matches only what needs no escape."""

import re
from re import _constants as codes  # type: ignore[attr-defined]
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from llm_text.grammar.combine import Unenforceable

MAX_PATTERN_CHARS = 2000
_REPEATS = (codes.MAX_REPEAT, codes.MIN_REPEAT)
Ranges = list[tuple[int, int]]
_ESCAPED: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_DIGITS: Ranges = [(0x30, 0x39)]
_WORD: Ranges = [*_DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)]
_SPACES: Ranges = [(0x20, 0x20)]
_OTHER_SPACES: Ranges = [(point, point) for point in (0x85, 0xA0, 0x1680, 0x205F, 0x3000, 0xFEFF)]
_OTHER_SPACES += [(0x2000, 0x202F)]
_LAST = 0x10FFFF


class Pattern:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_PATTERN_CHARS:
            raise Unenforceable("pattern", f"it is over {MAX_PATTERN_CHARS:,} characters")
        try:
            self._tree = _parser.parse(re.sub(r"(?<!\\)\(\?<(?=[A-Za-z_])", "(?P<", source))
        except (re.error, ValueError, RecursionError, OverflowError) as error:
            raise Unenforceable("pattern", f"it is invalid or not supported ({error})") from None
        if self._tree.state.flags & re.IGNORECASE:
            raise Unenforceable("pattern", "the flag i is not supported")

    def open_free_end(self) -> None:
        """Let any text follow a prefix such as `^https:`, or precede a suffix."""
        nodes, (anything,) = list(self._tree), _parser.parse(".*")
        starts, ends = (bool(nodes) and nodes[i][0] is codes.AT for i in (0, -1))
        if starts != ends:
            nodes = [*nodes, anything] if starts else [anything, *nodes]
            self._tree = _parser.SubPattern(self._tree.state, nodes)

    def limit(self, least: int, most: int | None) -> bool:
        """Cut one repeat so that every match has such a length. False if that cannot be done."""
        nodes, state = list(self._tree), self._tree.state
        widths = [_parser.SubPattern(state, [node]).getwidth() for node in nodes]
        shortest, longest = (sum(width[end] for width in widths) for end in (0, 1))
        if least <= shortest and (most is None or longest <= most):
            return True
        for i, (code, value) in enumerate(nodes):
            if code in _REPEATS and value[2].getwidth() == (1, 1):
                low = max(value[0], least - (shortest - widths[i][0]))
                high = value[1] if most is None else min(value[1], most - (longest - widths[i][1]))
                if low <= high:
                    nodes[i] = code, (low, high, value[2])
                    self._tree = _parser.SubPattern(state, nodes)
                    return True
        return False

    def rewritten(self) -> str:
        try:
            written = _sequence(self._tree, True, True)
        except RecursionError:
            raise Unenforceable("pattern", "it is nested too deeply") from None
        if written is None:
            raise Unenforceable("pattern", "it needs a quote, a backslash or a control character")
        return f"^{written}$"


def _sequence(tree: Any, first: bool, last: bool) -> str | None:
    """None if it can match nothing. `first` and `last` say which anchors it may have."""
    nodes = list(tree)
    if first and nodes[:1] in (
        [(codes.AT, codes.AT_BEGINNING)],
        [(codes.AT, codes.AT_BEGINNING_STRING)],
    ):
        del nodes[0]
    if last and nodes[-1:] in ([(codes.AT, codes.AT_END)], [(codes.AT, codes.AT_END_STRING)]):
        del nodes[-1]
    parts = [
        _node(code, value, first and i == 0, last and i == len(nodes) - 1)
        for i, (code, value) in enumerate(nodes)
    ]
    return None if None in parts else "".join(filter(None, parts))


def _node(code: Any, value: Any, first: bool, last: bool) -> str | None:
    match code:
        case codes.LITERAL:
            return _char(value) if _is_plain(value) else None
        case codes.NOT_LITERAL:
            return _class(_without([(value, value)]))
        case codes.ANY:
            return _class([(0, _LAST)])
        case codes.IN if value[0][0] is codes.NEGATE:
            return _class(_without([r for item in value[1:] for r in _member(item, widest=True)]))
        case codes.IN:
            return _class([r for item in value for r in _member(item, widest=False)])
        case codes.BRANCH:
            branches = [_sequence(branch, first, last) for branch in value[1]]
            kept = [branch for branch in branches if branch is not None]
            return f"({'|'.join(kept)})" if kept else None
        case codes.SUBPATTERN if value[1] & re.IGNORECASE:
            raise Unenforceable("pattern", "the flag i is not supported")
        case codes.SUBPATTERN:
            return _sequence(value[-1], first, last)
        case codes.MAX_REPEAT | codes.MIN_REPEAT:
            return _repeat(*value)
    raise Unenforceable(
        "pattern", "lookarounds, inner anchors and backreferences are not supported"
    )


def _repeat(low: int, high: int, tree: Any) -> str | None:
    body = _sequence(tree, False, False)
    if not body or not high:
        return None if body is None and low else ""
    single = len(tree) == 1 and tree[0][0] in (
        codes.LITERAL,
        codes.NOT_LITERAL,
        codes.ANY,
        codes.IN,
    )
    count = f"{{{low},{'' if high == codes.MAXREPEAT else high}}}"
    short = {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(count, count)
    return (body if single else f"({body})") + short


def _member(member: tuple[Any, Any], widest: bool) -> Ranges:
    """Validators differ on classes beyond ASCII, so take what all include, or what any does."""
    kind, item = member
    if kind is not codes.CATEGORY:
        return [item if kind is codes.RANGE else (item, item)]
    name = str(item).removeprefix("CATEGORY_")
    if name.startswith("NOT_"):
        return _without(_member((kind, getattr(codes, f"CATEGORY_{name[4:]}")), not widest))
    beyond = _OTHER_SPACES if name == "SPACE" else [(0x80, _LAST)]
    return {"DIGIT": _DIGITS, "WORD": _WORD, "SPACE": _SPACES}[name] + beyond * widest


def _without(ranges: Ranges) -> Ranges:
    """Every other character."""
    rest, start = [], 0
    for low, high in sorted([*ranges, (_LAST + 1, _LAST + 1)]):
        if start < low:
            rest.append((start, low - 1))
        start = max(start, high + 1)
    return rest


def _class(ranges: Ranges) -> str | None:
    barred = _without(_without([*_without(ranges), *_ESCAPED]))
    if not (allowed := _without(barred)):
        return None
    negated = allowed[-1][1] == _LAST
    members = ("-".join(map(_char, sorted({*ends}))) for ends in (barred if negated else allowed))
    return f"[{'^' * negated}{''.join(members)}]"


def _is_plain(point: int) -> bool:
    return point >= 32 and chr(point) not in '"\\'


def _char(point: int) -> str:
    if point < 0x80 and chr(point).isalnum():
        return chr(point)
    return f"\\u{{{point:x}}}"
