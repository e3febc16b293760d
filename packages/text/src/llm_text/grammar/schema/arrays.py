"""Lays out the items of an array."""

import math
from typing import NamedTuple

from llm_proto.number_range import NumberRange
from llm_text.grammar.budget import Unenforceable
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.tree import Words
from llm_text.grammar.schema.layouts import (
    Automaton,
    Explorer,
    Layout,
    Member,
    State,
    Unordered,
    cases,
)
from llm_text.grammar.schema.nodes import FALSE, Node
from llm_text.grammar.schema.solver import Solver, term_of
from llm_text.grammar.schema.values import (
    ArrayRule,
    Formula,
    Rule,
    Shape,
    Term,
    Values,
)

_DEEPEST_COUNT = 4


class _Place(NamedTuple):
    written: int  # items, up to a horizon
    condition: Formula
    matches: tuple[int, ...]  # for each rule with `contains`


def array_layout(solver: Solver, shape: Shape) -> Layout:
    return _Array(solver, shape).layout()


class _Array:
    def __init__(self, solver: Solver, shape: Shape) -> None:
        self._solver, self._shape, self._rules = solver, shape, shape.array_rules
        self._watched: list[ArrayRule] = self._solver.rules_in(shape.condition)
        self._searching = [rule for rule in self._rules + self._watched if rule.contains]
        self._prefix = max((len(rule.prefix) for rule in self._rules), default=0)
        self._low, self._high = shape.size
        self._is_unique = self._high > 1 and any(rule.is_unique for rule in self._rules)
        # Beyond it, all counts are alike.
        self._horizon = max([1, *map(_horizon, self._rules + self._watched)])

    def layout(self) -> Layout:
        is_simple = self._shape.condition is True and not self._searching
        if self._is_unique and is_simple and not self._prefix and (few := self._set_of_words()):
            return few
        automaton = self._automaton()
        if self._is_unique and not self._has_enough_items(automaton, is_simple):
            return Automaton({})
        return automaton

    def _item(self, index: int) -> Term:
        return term_of(rule.item(index) for rule in self._rules)

    def _set_of_words(self) -> Unordered | None:
        """A unique array of an enum's strings, which needs no guard."""
        values = self._solver.values(self._item(0))
        if not isinstance(values.strings, Words) or values != Values(strings=values.strings):
            return None
        words = sorted(values.strings.words)
        members = [(Member(None, (Node({"enum": (word,)}),)), False) for word in words]
        high = self._high if self._high < len(words) else math.inf
        result = Unordered(members, [], self._low, high)
        return result if result.fits_a_parameter else None

    def _automaton(self) -> Automaton:
        explorer = Explorer(_Place(0, self._shape.condition, (0,) * len(self._searching)))
        states = {}
        for number, place in explorer:
            self._solver.budget.spend(3)
            state = states[number] = State(not place.written, self._accepts(place))
            if place.written >= self._high or self._low > self._high:
                continue
            if self._is_settled(place):
                state.tail = [Member(None, self._item(place.written))]
                state.low, state.high = (
                    max(self._low - place.written, 0),
                    self._high - place.written,
                )
                continue
            state.edges = [(Member(None, t), explorer.number(p)) for t, p in self._moves(place)]
        return Automaton(states, self._is_unique)

    def _is_settled(self, place: _Place) -> bool:
        """Whether all further items are alike."""
        has_matches = all(
            n >= rule.low_matches and rule.high_matches == math.inf
            for rule, n in zip(self._searching, place.matches, strict=True)
            if rule in self._rules
        )
        return place.condition is True and place.written >= self._prefix and has_matches

    def _accepts(self, place: _Place) -> bool:
        matches = dict(zip(self._searching, place.matches, strict=True))
        holds: dict[Rule, bool] = {
            rule: rule.low <= place.written <= rule.high
            and (rule not in matches or rule.low_matches <= matches[rule] <= rule.high_matches)
            for rule in self._rules + self._watched
        }
        if not all(holds[rule] for rule in self._rules):
            return False
        # An array of several items may or may not be unique, unless its own rules say so.
        unknown = [r for r in self._watched if r.is_unique and holds[r] and place.written > 1]
        for rule in unknown if not self._is_unique else ():
            del holds[rule]
        if not isinstance(accepts := self._solver.assigned(place.condition, holds), bool):
            raise Unenforceable("uniqueItems", "it cannot be enforced in not, if or a oneOf")
        return accepts

    def _moves(self, place: _Place) -> list[tuple[Term, _Place]]:
        solver, index = self._solver, place.written
        too_long: dict[Rule, bool] = {rule: False for rule in self._watched if index >= rule.high}
        if (condition := self._solver.assigned(place.condition, too_long)) is False:
            return []
        found = cases(solver, self._item(index), condition, lambda r: [_item_of(r, index)])
        moves = [
            (term, _Place(min(index + 1, self._horizon), left, place.matches))
            for term, left in found
            if term != (FALSE,)
        ]
        for i, rule in enumerate(self._searching):
            moves = [way for move in moves for way in self._searched(i, rule, *move)]
        return moves

    def _searched(
        self, i: int, rule: ArrayRule, term: Term, place: _Place
    ) -> list[tuple[Term, _Place]]:
        """Splits an item's values by whether they match a rule's `contains`."""
        assert rule.contains is not None
        self._solver.budget.spend(3)
        is_own, matches = rule in self._rules, place.matches
        is_bounded = rule.high_matches < math.inf
        enough = max(rule.low_matches, rule.high_matches + 1 if is_bounded else 0)
        if matches[i] >= enough or not (is_own or rule in self._solver.rules_in(place.condition)):
            return [(term, place)]
        # Where only enough matches count, an item that is not counted may match too.
        other = term if is_own and not is_bounded else term_of((*term, rule.contains.negation))
        counted = place._replace(matches=(*matches[:i], matches[i] + 1, *matches[i + 1 :]))
        ways = [(other, place), (term_of((*term, rule.contains)), counted)]
        return [way for way in ways if not self._solver.is_empty(way[0])]

    def _has_enough_items(self, automaton: Automaton, is_simple: bool) -> bool:
        """Whether different items never run out before the array may end. False if always."""
        if is_simple:
            indices = range(min(self._low, self._prefix + 1))
            needs = [(self._item(i), i + 1 if i < self._prefix else self._low) for i in indices]
            if all(n == 1 or _count(self._solver, term, n) == n for term, n in needs):
                return True
            values = self._solver.values(self._item(0))
            if not self._prefix and not (
                values.arrays or values.objects or len(values.numbers) > 1
            ):
                return False
        else:
            wanted = sum(rule.low_matches for rule in self._searching)
            needs_only_a_new_kind = self._shape.condition is True and all(
                rule.low_matches <= 1 and rule.high_matches == math.inf for rule in self._searching
            )
            if needs_only_a_new_kind and self._low <= 1 and not self._prefix:
                return True
            needed = self._horizon + wanted
            terms = dict.fromkeys(automaton.terms())
            counts = (_count(self._solver, term, needed) for term in terms)
            if sum(0 < count < needed for count in counts) == 0:
                return True
        raise Unenforceable("uniqueItems", "its items have so few values that they could run out")


def _item_of(rule: Rule, index: int) -> Node:
    assert isinstance(rule, ArrayRule)
    return rule.item(index)


def _horizon(rule: ArrayRule) -> int:
    beyond_the_most = 0 if rule.high == math.inf else int(rule.high) + 1
    return max(len(rule.prefix), rule.low, beyond_the_most, 2 * rule.is_unique)


def _count(solver: Solver, term: Term, most: int, depth: int = 0) -> int:
    """How many values a term has, up to `most`. For arrays and objects it may say too few."""
    if solver.is_empty(term):
        return 0
    solver.budget.spend(4)
    values = solver.values(term)
    texts = [] if values.strings is tree.NOTHING else solver.derivatives.texts(values.strings, most)
    points = {one.low for one in values.numbers if one.low is not None and one.low == one.high}
    numbers = max([len(points), *(_count_numbers(solver, one, most) for one in values.numbers)])
    total = len(values.literals) + numbers + (most if texts is None else len(texts))
    for is_array, shapes in (True, values.arrays), (False, values.objects):
        if shapes and total < most:
            total += max(_count_containers(solver, s, is_array, most, depth) for s in shapes)
    return min(total, most)


def _count_numbers(solver: Solver, numbers: NumberRange, most: int) -> int:
    low, high, step = numbers.low, numbers.high, numbers.step
    if low is None or high is None or not step:
        return 1 if low is not None and low == high else most
    first, last = math.ceil(low / step), high // step
    if not numbers.not_steps:
        return last + 1 - first
    tried = min(last + 1 - first, 4 * most)
    solver.budget.spend(tried * len(numbers.not_steps))
    return sum(i * step in numbers for i in range(first, first + tried))


def _count_containers(solver: Solver, shape: Shape, is_array: bool, most: int, depth: int) -> int:
    low, high = shape.size
    if shape.condition is not True or depth == _DEEPEST_COUNT or not high:
        return 1
    if is_array:
        rules = shape.array_rules
        if any(rule.contains for rule in rules):
            return 1
        is_unique = any(rule.is_unique for rule in rules)
        prefix = max((len(rule.prefix) for rule in rules), default=0)
        items = (term_of(r.item(i) for r in rules) for i in range(max(min(low, prefix + 1), 1)))
        counts = [_count(solver, item, most, depth + 1) for item in items]
        if high == math.inf and counts[0] and not (prefix or is_unique):
            return most
        return max(counts[0] if is_unique else math.prod(counts), 1)
    if not shape.names:
        is_open = not any(rule.names or rule.rest is FALSE for rule in shape.object_rules)
        return most if is_open else 1
    required = {name for rule in shape.object_rules for name in rule.required}
    is_free = low <= len(required) and high >= len(shape.names)
    return math.prod(
        _count(solver, solver.member(shape, name), most, depth + 1) + (name not in required)
        for name in shape.names
        if is_free or name in required
    )
