"""Lays out the properties of an object."""

import math
from functools import partial
from typing import NamedTuple

from llm_text.grammar.budget import Unenforceable
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.tree import ANYTHING, NOTHING, Regex, Words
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
    Formula,
    ObjectRule,
    Rule,
    Shape,
    Term,
)

_MOST_LISTED = 64  # keys of a pattern that has so few that they could run out


class _Region(NamedTuple):
    """Keys that no rule names, and that all rules treat alike."""

    keys: Regex
    inside: frozenset[Regex]  # the rules' sets of keys that they are in


class _Place(NamedTuple):
    position: int  # in the list of names
    condition: Formula
    written: int  # members, up to a horizon
    follows_a_member: bool  # an extra property comes only then, so that there is one parse


def is_closed_by_default(shape: Shape) -> bool:
    """Whether it names properties, and says nothing of others."""
    rules = shape.object_rules
    has_names = any(rule.named or rule.patterns for rule in rules)
    return has_names and all(rule.rest is None for rule in rules)


def object_layout(solver: Solver, shape: Shape, is_closed: bool) -> Layout:
    """A closed object gets only the properties that it names, by name or by pattern."""
    return _Object(solver, shape, is_closed).layout()


class _Object:
    def __init__(self, solver: Solver, shape: Shape, is_closed: bool) -> None:
        self._solver, self._shape, self._rules = solver, shape, shape.object_rules
        self._required = {name for rule in self._rules for name in rule.required}
        self._names = dict.fromkeys(shape.names)
        self._is_closed = is_closed or any(r.rest is FALSE and not r.patterns for r in self._rules)
        self._patterns = [keys for rule in self._rules for keys, _ in rule.patterns]
        self._condition = self._solver.assigned(
            shape.condition,
            {
                rule: False
                for rule in self._solver.rules_in(shape.condition)
                if not all(map(self._may_have, rule.required))
            },
        )
        self._watched: list[ObjectRule] = self._solver.rules_in(self._condition)
        others = (name for rule in self._watched for name in (*rule.named, *rule.required))
        self._names |= dict.fromkeys(filter(self._may_have, others))
        self._low, self._high = shape.size
        self._regions = self._find_regions() if self._patterns or not self._is_closed else []

    def layout(self) -> Layout:
        self._solver.budget.spend(2 + len(self._names))
        if self._condition is not True:
            return self._automaton()
        extras = [Member(region.keys, self._term(region)) for region in self._regions]
        low, high = max(self._low - len(self._required), 0), self._high - len(self._required)
        if not self._names:
            state = State(True, accepts=not low, tail=extras, low=low, high=high)
            return Automaton({0: state} if low <= high else {}, is_distinct=low > 1)
        members = [
            (Member(tree.words([name]), self._term(name)), name in self._required)
            for name in self._names
        ]
        if not extras and self._high >= len(members):
            high = math.inf
        unordered = Unordered(members, extras, low, high, is_distinct=low > 1)
        return unordered if high >= 0 and unordered.fits_a_parameter else self._automaton()

    def _may_have(self, name: str) -> bool:
        matches = self._solver.derivatives.matches
        is_named = name in self._names or any(matches(keys, name) for keys in self._patterns)
        return is_named or not self._is_closed

    def _term(self, key: str | _Region) -> Term:
        if isinstance(key, str):
            return self._solver.member(self._shape, key)
        return term_of(node for rule in self._rules for node in self._asked(key, rule))

    def _asked(self, key: str | _Region, rule: Rule) -> list[Node]:
        assert isinstance(rule, ObjectRule)
        if isinstance(key, str):
            return self._solver.nodes_for(rule, key)
        return self._solver.nodes_where(rule, key.inside.__contains__)

    def _find_regions(self) -> list[_Region]:
        """Keys that are few become names, since each may come only once."""
        solver, rules = self._solver, self._rules + self._watched
        meet = solver.derivatives.meet
        tests = [solver.values((rule.names,)).strings for rule in rules if rule.names]
        tests += [keys for rule in rules for keys, _ in rule.patterns]
        regions = [_Region(ANYTHING, frozenset())]
        for test in dict.fromkeys(tests):
            solver.budget.spend(4 * len(regions))
            halves = (
                half
                for keys, inside in regions
                for half in (
                    _Region(meet(keys, test), inside | {test}),
                    _Region(meet(keys, tree.complement(test)), inside),
                )
            )
            regions = [half for half in halves if half.keys is not NOTHING]
        kept, unnamed = [], tree.complement(tree.words(self._names))
        solver.budget.spend(sum(map(len, self._names)) // 64)
        must_count = self._low > len(self._required) or self._condition is not True
        for region in regions:
            if self._is_closed and region.inside.isdisjoint(self._patterns):
                continue
            if self._term(region) == (FALSE,) or (keys := meet(region.keys, unnamed)) is NOTHING:
                continue
            few = None
            if must_count or isinstance(keys, Words):
                few = solver.derivatives.texts(keys, max(_MOST_LISTED, self._low))
            if few is None:
                kept.append(region._replace(keys=keys))
            else:
                self._names |= dict.fromkeys(few)
        return kept

    def _automaton(self) -> Automaton:
        names, solver = list(self._names), self._solver
        most = math.inf if self._regions else len(names)
        counted = [r for r in (*self._rules, *self._watched) if _counts(r, self._required, most)]
        horizon = max([1, *(r.low if r.high >= most else int(r.high) + 1 for r in counted)])
        if horizon > 2**16:
            raise Unenforceable("maxProperties", "it is too large to be counted here")
        # A rule that only names properties holds once they have all passed.
        settled: dict[int, dict[Rule, bool]] = {}
        positions = {name: i for i, name in enumerate(names)}
        for rule in self._watched:
            if not (self._regions and _has_unnamed(rule)) and rule not in counted:
                own = names if _has_unnamed(rule) else (*rule.named, *rule.required)
                last = max((positions.get(name, -1) for name in own), default=-1)
                settled.setdefault(last, {})[rule] = True
        explorer = Explorer(
            _Place(0, self._solver.assigned(self._condition, settled.get(-1, {})), 0, True)
        )
        last_required = max(map(positions.__getitem__, self._required), default=-1)
        states, has_telling_extras = {}, horizon > 1

        def moves(key: str | _Region, condition: Formula) -> list[tuple[Member, Formula]]:
            keys = tree.words([key]) if isinstance(key, str) else key.keys
            found = cases(solver, self._term(key), condition, partial(self._asked, key))
            return [(Member(keys, term), left) for term, left in found]

        for number, (position, condition, count, follows_a_member) in explorer:
            solver.budget.spend(3)
            state = states[number] = State(is_first=not count)
            more, has_room = min(count + 1, horizon), count < self._high
            if follows_a_member and self._regions:
                for region in self._regions if has_room and position > last_required else ():
                    for member, left in moves(region, condition):
                        has_telling_extras |= left != condition
                        target = explorer.number(_Place(position, left, more, True))
                        state.edges.append((member, target))
                state.edges.append(
                    (None, explorer.number(_Place(position, condition, count, False)))
                )
            elif position < len(names):
                name = names[position]
                options: list[tuple[Member | None, Formula]] = []
                options += moves(name, condition) if has_room else ()
                if name not in self._required:
                    lacking = {
                        r: False for r in self._solver.rules_in(condition) if name in r.required
                    }
                    options.append((None, self._solver.assigned(condition, lacking)))
                for option, left in options:
                    if (
                        left := self._solver.assigned(left, settled.get(position, {}))
                    ) is not False:
                        follows = bool(option and self._regions)
                        place = _Place(position + 1, left, more if option else count, follows)
                        state.edges.append((option, explorer.number(place)))
            else:
                holds: dict[Rule, bool] = {
                    r: r not in counted or r.low <= count <= r.high for r in self._watched
                }
                has_enough = count >= self._low or self._low <= len(self._required)
                state.accepts = has_enough and self._solver.assigned(condition, holds) is True
        return Automaton(states, is_distinct=has_telling_extras and bool(self._regions))


def _has_unnamed(rule: ObjectRule) -> bool:
    return bool(rule.patterns or rule.rest or rule.names)


def _counts(rule: ObjectRule, required: set[str], most: float) -> bool:
    return rule.low > len(required) or rule.high < most
