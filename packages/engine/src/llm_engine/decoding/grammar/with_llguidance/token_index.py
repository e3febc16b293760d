"""Finds the few tokens that the JSON guard has to look at."""

import re
from bisect import bisect_left
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.intp]
# A token may lead from a safe place to a repeat, or to a number, if it has one of these.
_WHOLE_ITEM = rb'\[\s*["\-0-9\[{tfn].*,|\{\s*".*,'
_NUMBER = rb"[-0-9]"
_SHORT_NUMERAL = re.compile(rb"[0-9]{1,3}")


class Suspects(NamedTuple):
    """Tokens, by where the output is."""

    outside: Ids  # of any JSON
    between: Ids  # within JSON, and not in a string
    in_string: Ids


class Numerals(NamedTuple):
    """The tokens in which a digit follows some prefix."""

    digits: tuple[bytes, ...]  # of those that have only a few digits more
    ids: Ids
    others: Ids


class TokenIndex:
    """The tokens as a trie, and those that can go a long way in JSON."""

    def __init__(self, tokens: list[bytes]) -> None:
        order = sorted(filter(tokens.__getitem__, range(len(tokens))), key=tokens.__getitem__)
        self._sorted, self._ids = [tokens[i] for i in order], np.array(order, np.intp)
        self._children: dict[bytes, bytes] = {}
        self._numerals: dict[bytes, Numerals] = {}
        has_signs = re.compile(rb'["\[{,0-9-]').search
        signed = [(i, token) for i, token in enumerate(tokens) if has_signs(token)]

        def having(pattern: bytes) -> Ids:
            search = re.compile(pattern, re.DOTALL).search
            return np.array([i for i, token in signed if search(token)], np.intp)

        whole_items = having(_WHOLE_ITEM)
        self.first_items = Suspects(whole_items, whole_items, having(b'".*(%s)' % _WHOLE_ITEM))
        self.later_items = Suspects(whole_items, having(b","), having(b'".*,'))
        self.numbers = Suspects(
            having(rb"[\[{].*" + _NUMBER),
            having(rb"[^-0-9.].*" + _NUMBER),
            having(b'".*' + _NUMBER),
        )
        self.string_ends = having(b'"')

    def starting_with(self, prefix: bytes) -> Ids:
        return self._ids[slice(*self._span(prefix, prefix + b"\xff"))]

    def equal_to(self, text: bytes) -> Ids:
        return self._ids[slice(*self._span(text, text + b"\x00"))]

    def next_bytes(self, prefix: bytes) -> bytes:
        """Each byte with which a token goes on."""
        if (found := self._children.get(prefix)) is None:
            longer = self._sorted[slice(*self._span(prefix + b"\x00", prefix + b"\xff"))]
            found = self._children[prefix] = bytes(sorted({token[len(prefix)] for token in longer}))
        return found

    def numerals_after(self, prefix: bytes) -> Numerals:
        if (found := self._numerals.get(prefix)) is None:
            span = slice(*self._span(prefix + b"0", prefix + b":"))
            rests = [token[len(prefix) :] for token in self._sorted[span]]
            is_short = np.array([bool(_SHORT_NUMERAL.fullmatch(rest)) for rest in rests], bool)
            digits, ids = tuple(compress(rests, is_short)), self._ids[span]
            found = self._numerals[prefix] = Numerals(digits, ids[is_short], ids[~is_short])
        return found

    def _span(self, first: bytes, end: bytes) -> tuple[int, int]:
        return bisect_left(self._sorted, first), bisect_left(self._sorted, end)
