"""Rewrites the regular expression of a JSON string so that it matches only what needs no escape."""

import re
from collections.abc import Sequence

from llm_text.grammar.combine import Unenforceable
from llm_text.grammar.regex_tree import (
    Alternation,
    Anchor,
    Category,
    Char,
    CharClass,
    Group,
    Node,
    Repeat,
    parse_regex,
)

MAX_PATTERN_CHARS = 2000
Ranges = list[tuple[int, int]]
_ESCAPED: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_DIGITS: Ranges = [(0x30, 0x39)]
_WORD: Ranges = [*_DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)]
_SPACES: Ranges = [(0x20, 0x20)]
_OTHER_SPACES: Ranges = [(point, point) for point in (0x85, 0xA0, 0x1680, 0x205F, 0x3000, 0xFEFF)]
_OTHER_SPACES += [(0x2000, 0x202F)]
_LAST = 0x10FFFF


class Pattern:
    """A schema's `pattern`, which can be widened or narrowed before it is written for xgrammar."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_PATTERN_CHARS:
            raise Unenforceable("pattern", f"it is over {MAX_PATTERN_CHARS:,} characters")
        whole = parse_regex(re.sub(r"(?<!\\)\(\?<(?=[A-Za-z_])", "(?P<", source))
        self._nodes = list(_body(whole))

    def open_free_end(self) -> None:
        """Let any text follow a prefix such as `^https:`, or precede a suffix."""
        nodes, anything = self._nodes, parse_regex(".*").body
        starts, ends = (bool(nodes) and isinstance(nodes[i], Anchor) for i in (0, -1))
        if starts != ends:
            self._nodes = [*nodes, *anything] if starts else [*anything, *nodes]

    def limit(self, least: int, most: int | None) -> bool:
        """Cut one repeat so that every match has such a length. False if that cannot be done."""
        shortest, longest = _width(self._nodes)
        if least <= shortest and (most is None or longest <= most):
            return True
        for i, node in enumerate(self._nodes):
            if isinstance(node, Repeat) and _width(node.body) == (1, 1):
                low = max(node.low, least - (shortest - node.width[0]))
                room = None if most is None else most - (longest - node.width[1])
                high = min((end for end in (node.high, room) if end is not None), default=None)
                if high is None or low <= high:
                    width = low, node.width[1] if high is None else high
                    self._nodes[i] = Repeat(low, high, node.body, width=width)
                    return True
        return False

    def rewritten(self) -> str:
        try:
            written = _sequence(self._nodes, True, True)
        except RecursionError:
            raise Unenforceable("pattern", "it is nested too deeply") from None
        if written is None:
            raise Unenforceable("pattern", "it needs a quote, a backslash or a control character")
        return f"^{written}$"


def _body(group: Group) -> Sequence[Node]:
    if group.ignores_case:
        raise Unenforceable("pattern", "the flag i is not supported")
    return group.body


def _width(nodes: Sequence[Node]) -> tuple[int, int]:
    return sum(node.width[0] for node in nodes), sum(node.width[1] for node in nodes)


def _sequence(body: Sequence[Node], first: bool, last: bool) -> str | None:
    """Write nodes, or None if they match nothing. `first` and `last` allow those anchors."""
    nodes = list(body)
    if first and nodes[:1] == [Anchor("start")]:
        del nodes[0]
    if last and nodes[-1:] == [Anchor("end")]:
        del nodes[-1]
    parts = [
        _node(node, first and i == 0, last and i == len(nodes) - 1) for i, node in enumerate(nodes)
    ]
    return None if None in parts else "".join(filter(None, parts))


def _node(node: Node, first: bool, last: bool) -> str | None:
    match node:
        case Char(point):
            return _char(point) if _is_plain(point) else None
        case CharClass(members, negated):
            ranges = [one for member in members for one in _member(member, widest=negated)]
            return _class(_without(ranges) if negated else ranges)
        case Alternation(branches):
            written = [_sequence(branch, first, last) for branch in branches]
            kept = [branch for branch in written if branch is not None]
            return f"({'|'.join(kept)})" if kept else None
        case Group():
            return _sequence(_body(node), first, last)
        case Repeat(low, high, body):
            return _repeat(low, high, body)
    raise Unenforceable(
        "pattern", "lookarounds, inner anchors and backreferences are not supported"
    )


def _repeat(low: int, high: int | None, nodes: Sequence[Node]) -> str | None:
    body = _sequence(nodes, False, False)
    if not body or high == 0:
        return None if body is None and low else ""
    single = len(nodes) == 1 and isinstance(nodes[0], Char | CharClass)
    count = f"{{{low},{'' if high is None else high}}}"
    short = {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(count, count)
    return (body if single else f"({body})") + short


def _member(member: tuple[int, int] | Category, widest: bool) -> Ranges:
    """The characters of a class's member.

    Validators differ on categories beyond ASCII, so take what all include, or what any does.
    """
    if not isinstance(member, Category):
        return [member]
    if member.negated:
        return _without(_member(Category(member.name, False), not widest))
    beyond = _OTHER_SPACES if member.name == "space" else [(0x80, _LAST)]
    return {"digit": _DIGITS, "word": _WORD, "space": _SPACES}[member.name] + beyond * widest


def _without(ranges: Ranges) -> Ranges:
    """The ranges of all other characters."""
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
