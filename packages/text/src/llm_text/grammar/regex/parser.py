r"""Parses a regular expression in ECMA-262's syntax, which JSON Schema names.

It also takes what Python and PCRE add and people write: `(?P<name>`, `\A`, `\z` and flags.
"""

import itertools
import math
import re
from array import array
from bisect import bisect_left
from functools import cache, lru_cache

import regex as unicode_tables

from llm_text.grammar.budget import Budget, Unenforceable
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.tree import ANYTHING, END, MAX_COUNT, START, Ranges, Regex

MAX_GROUP_DEPTH = 64
_FEW_RANGES, _PROPERTY_STEPS = 16, 1500  # a property is found by a pass over all of Unicode
_LINE_ENDS: Ranges = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_SPACES = (0x20, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF)
_CATEGORIES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": tree.merged([(9, 13), (0x2000, 0x200A), *_LINE_ENDS, *((c, c) for c in _SPACES)]),
}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "a": 7, "e": 27}
_QUANTIFIER = re.compile(r"([*+?])|\{([0-9]{1,20})?(,)?([0-9]{1,20})?(?<!\{)(?<!\{,)\}")
_GROUP = re.compile(r"\?(?:(<?[=!])|P?<[^>]+>|([ims]*)(?:-([ims]+))?([:)]))")
_CODE = re.compile(
    r"[ux]\{([0-9a-fA-F]{1,6})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|U([0-9a-fA-F]{8})"
)
_LOW_SURROGATE = re.compile(r"\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_OTHER_CODE = re.compile(r"c([A-Za-z])|(0[0-7]{0,2})")
_PROPERTY = re.compile(r"([pP])(?:\{([\w= -]{1,64})\}|([A-Z]))")


def parse(source: str, budget: Budget | None = None) -> Regex:
    """The expression's tree, which may have lookarounds. Raises `Unenforceable`."""
    parser = _Parser(source, budget or Budget())
    result = parser.alternatives(0)
    if parser.at < len(source):
        raise parser.error("a parenthesis closes no group")
    if MAX_COUNT < result.shortest < math.inf:
        raise parser.error("no reply is that long")
    return result


class _Parser:
    def __init__(self, source: str, budget: Budget) -> None:
        self._source, self._budget = source, budget
        self.at = 0
        self._flags: set[str] = set()

    def error(self, cause: str) -> Unenforceable:
        return Unenforceable("pattern", f"{cause}, near character {self.at}")

    def alternatives(self, depth: int) -> Regex:
        if depth > MAX_GROUP_DEPTH:
            raise self.error(f"its groups are nested over {MAX_GROUP_DEPTH} deep")
        branches: list[list[Regex]] = [[]]
        while self._source[self.at : self.at + 1] not in ("", ")"):
            if self._take("|"):
                branches.append([])
            else:
                branches[-1].append(self._quantified(self._atom(depth)))
        for branch in branches:  # the states of a lexer grow with the square of an optional run
            runs = itertools.groupby(part.nullable for part in branch)
            self._budget.spend(sum(sum(run) ** 2 for _, run in runs) // 2)
        return tree.either(*(tree.sequence(*branch) for branch in branches))

    def _take(self, text: str) -> bool:
        if is_next := self._source.startswith(text, self.at):
            self.at += len(text)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self.at):
            self.at = found.end()
        return found

    def _next(self) -> str:
        if self.at == len(self._source):
            raise self.error("it ends within a class or an escape")
        self.at += 1
        return self._source[self.at - 1]

    def _quantified(self, body: Regex) -> Regex:
        if not (found := self._match(_QUANTIFIER)):
            return body
        sign, least, comma, most = found.groups()
        low = int(sign == "+") if sign else int(least or 0)
        high = 1 if sign == "?" else int(most) if most else math.inf if sign or comma else low
        if low > min(high, MAX_COUNT) or MAX_COUNT < low * body.shortest < math.inf:
            raise self.error("a repeat's counts are out of order, or too large")
        if not self._take("?") and self._take("+"):
            raise self.error("a possessive repeat cannot be enforced")
        return tree.repeat(body, low, high if high <= MAX_COUNT else math.inf)

    def _atom(self, depth: int) -> Regex:
        if self._match(_QUANTIFIER):
            raise self.error("a repeat has nothing before it")
        match char := self._next():
            case "(":
                return self._group(depth)
            case "[":
                return self._class()
            case ".":
                return tree.chars(tree.inverse(() if "s" in self._flags else _LINE_ENDS))
            case "^" if "m" in self._flags:
                return tree.either(START, _after(_LINE_ENDS))
            case "$" if "m" in self._flags:
                return tree.either(END, _before(_LINE_ENDS))
            case "^" | "$":
                return START if char == "^" else END
            case "\\" if self._take("A"):
                return START
            case "\\" if self._take("z") or self._take("Z"):
                return END
            case "\\" if self._take("b"):
                return _word_boundary(True)
            case "\\" if self._take("B"):
                return _word_boundary(False)
        return self._chars(self._cased(self._member(char)))

    def _group(self, depth: int) -> Regex:
        outer_flags, look = self._flags, ""
        if found := self._match(_GROUP):
            look, added, removed, ending = found.groups("")
            self._flags = (self._flags | set(added)) - set(removed)
            if ending == ")":  # flags for the rest of the group around it
                return tree.EMPTY
        elif self._take("?"):
            raise self.error("this kind of group cannot be enforced")
        body = self.alternatives(depth + 1)
        if not self._take(")"):
            raise self.error("a group is not closed")
        self._flags = outer_flags
        if look.startswith("<"):
            return tree.behind(tree.sequence(ANYTHING, body), negated=look == "<!")
        if look:
            rest = tree.sequence(body, ANYTHING)
            return tree.ahead(rest if look == "=" else tree.complement(rest))
        return body

    def _class(self) -> Regex:
        is_negated, ranges = self._take("^"), list[tuple[int, int]]()
        while not self._take("]"):
            first = self._member(self._next())
            if self._source.startswith("-]", self.at) or not self._take("-"):
                ranges += first
            elif _is_one(last := self._member(self._next())) and _is_one(first):
                if first > last:
                    raise self.error("a range is out of order")
                ranges.append((first[0][0], last[0][0]))
            else:  # as in [\w-.]
                ranges += *first, (0x2D, 0x2D), *last
        cased = self._cased(tuple(ranges))
        return self._chars(tree.inverse(cased) if is_negated else cased)

    def _chars(self, ranges: Ranges) -> Regex:
        """Charges for the work that it will take to spell a large class in JSON."""
        result = tree.chars(ranges)
        if isinstance(result, tree.Chars) and len(result.ranges) > _FEW_RANGES:
            self._budget.spend_once(result, 4 * len(result.ranges))
        return result

    def _member(self, char: str) -> Ranges:
        """The characters that a literal or an escape stands for."""
        if char != "\\":
            point = ord(char)
        elif found := self._match(_CODE):
            point = int(found[found.lastindex or 0], 16)
            if 0xD800 <= point < 0xDC00 and (low := self._match(_LOW_SURROGATE)):
                point = 0x10000 + ((point - 0xD800) << 10) + int(low[1], 16) - 0xDC00
            if point > 0x10FFFF:
                raise self.error("an escape is beyond Unicode")
        elif found := self._match(_OTHER_CODE):
            point = ord(found[1]) % 32 if found[1] else int(found[2], 8)
        elif found := self._match(_PROPERTY):
            self._budget.spend_once(name := found[2] or found[3], _PROPERTY_STEPS)
            try:
                ranges = _property(name)
            except unicode_tables.error:
                raise self.error("it names an unknown Unicode property") from None
            self._budget.spend(len(ranges) // 4)
            return ranges if found[1] == "p" else tree.inverse(ranges)
        elif (char := self._next()) in "dwsDWS":
            return _CATEGORIES[char] if char.islower() else tree.inverse(_CATEGORIES[char.lower()])
        elif char in "123456789k":
            raise self.error("a backreference cannot be enforced")
        elif char in "pPQGKRXhHN":  # each means something elsewhere, and a letter in ECMA-262
            raise self.error(f"\\{char} has no one meaning")
        else:
            point = 8 if char == "b" else _CONTROLS.get(char, ord(char))
        return ((point, point),)

    def _cased(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        others = [one for ends in ranges for one in _other_cases(*ends)]
        self._budget.spend(len(others) // 8)
        return tree.merged([*ranges, *others])


def _is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _after(ranges: Ranges, negated: bool = False) -> Regex:
    return tree.behind(tree.sequence(ANYTHING, tree.chars(ranges)), negated)


def _before(ranges: Ranges, negated: bool = False) -> Regex:
    rest = tree.sequence(tree.chars(ranges), ANYTHING)
    return tree.ahead(tree.complement(rest) if negated else rest)


def _word_boundary(is_wanted: bool) -> Regex:
    word = _CATEGORIES["w"]
    sides = (
        tree.sequence(_after(word, no), _before(word, no != is_wanted)) for no in (False, True)
    )
    return tree.either(*sides)


@cache
def _all_characters() -> str:
    return array("I", range(0x110000)).tobytes().decode("utf-32", "surrogatepass")


@lru_cache(256)
def _property(name: str) -> Ranges:
    runs = unicode_tables.finditer(rf"\p{{{name}}}+", _all_characters())
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _case_pairs() -> list[tuple[int, int]]:
    """Each character that has another case, with that one. None crosses into ASCII."""
    pairs = ((c, chr(c).swapcase()) for c in range(0x1E944))
    return [
        (c, ord(other))
        for c, other in pairs
        if len(other) == 1 and ord(other) != c and (c < 128) == other.isascii()
    ]


def _other_cases(low: int, high: int) -> list[tuple[int, int]]:
    pairs = _case_pairs()
    found = pairs[bisect_left(pairs, (low, 0)) : bisect_left(pairs, (high + 1, 0))]
    return [(other, other) for _, other in found]
