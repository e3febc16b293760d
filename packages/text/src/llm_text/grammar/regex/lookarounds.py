"""Rewrites anchors, lookarounds and word boundaries away.

A lookahead is an intersection with the rest of the expression. One within a loop, or a lookbehind,
has no such form: then the expression becomes an automaton, and that an expression again.
"""

import itertools

from llm_text.grammar.budget import Budget
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.derivatives import Derivatives, alphabet, derive
from llm_text.grammar.regex.tree import (
    ANYTHING,
    EMPTY,
    NOTHING,
    START,
    Ahead,
    Behind,
    Both,
    Either,
    Not,
    Regex,
    Repeat,
    Sequence,
)

_MOST_UNROLLED = 8
Rest = tuple[Regex, Regex]  # the texts that may follow: at the very start, and anywhere else
Past = tuple[Regex, ...]  # for each lookbehind, the derivative of its body by the text so far


def without_lookarounds(node: Regex, budget: Budget) -> Regex:
    """The whole texts that an expression matches."""
    if not node.has_lookarounds:
        return node
    if isinstance(node, Either):
        return tree.either(*(without_lookarounds(part, budget) for part in node.parts))
    if isinstance(node, Not):
        return tree.complement(without_lookarounds(node.body, budget))
    if not any(map(_needs_automaton, tree.descendants(node))):
        return _followed_by(node, (EMPTY, EMPTY), budget)[0]
    # Lookaheads at the start get automata of their own, which is far smaller than one for all.
    parts = list(node.parts) if isinstance(node, Sequence) else [node]
    if parts[:2] == [ANYTHING, START] or parts[0] == START:
        del parts[: parts.index(START) + 1]
    leading = []
    while parts and isinstance(first := parts[0], Ahead):
        leading.append(without_lookarounds(first.body, budget))
        del parts[0]
    return tree.both(*leading, _Automaton(tree.sequence(*parts), budget).regex())


def _needs_automaton(node: Regex) -> bool:
    if isinstance(node, Repeat):
        return node.has_lookarounds and node.high > _MOST_UNROLLED
    return isinstance(node, Behind) and node != START


def _followed_by(node: Regex, rest: Rest, budget: Budget) -> Rest:
    at_start, elsewhere = rest
    budget.spend(1 + (len(tree.children(at_start)) + len(tree.children(elsewhere))) // 8)
    if not node.has_lookarounds:
        later = tree.sequence(node, elsewhere)
        if at_start == elsewhere or not node.nullable:
            return later, later
        moved = tree.sequence(tree.both(node, tree.complement(EMPTY)), elsewhere)
        return tree.either(moved, at_start), later
    match node:
        case Behind():  # the start
            return at_start, NOTHING
        case Ahead(body):
            first, other = _followed_by(body, (EMPTY, EMPTY), budget)
            return tree.both(first, at_start), tree.both(other, elsewhere)
        case Not(body):  # only ever the body of a lookahead
            first, other = _followed_by(body, rest, budget)
            return tree.complement(first), tree.complement(other)
        case Either(parts):
            firsts, others = zip(*(_followed_by(p, rest, budget) for p in parts), strict=True)
            return tree.either(*firsts), tree.either(*others)
        case Sequence(parts):
            runs = itertools.groupby(reversed(parts), lambda part: part.has_lookarounds)
            for has_lookarounds, run in runs:
                for part in run if has_lookarounds else [tree.sequence(*list(run)[::-1])]:
                    rest = _followed_by(part, rest, budget)
            return rest
    assert isinstance(node, Repeat)
    for count in range(int(node.high), 0, -1):
        rest = _followed_by(node.body, rest, budget)
        if count > node.low:
            rest = tree.either(rest[0], at_start), tree.either(rest[1], elsewhere)
    return rest


class _Automaton:
    """The deterministic automaton of an expression, by derivatives that know the text so far."""

    def __init__(self, start: Regex, budget: Budget) -> None:
        self._budget, self._plain = budget, Derivatives(budget)
        bodies = list({node.body for node in tree.descendants(start) if isinstance(node, Behind)})
        self._past: dict[Regex, Regex] = {}  # of the state that is being left
        self._classes = alphabet(start, budget)
        self._moves: list[list[int]] = []  # by state and class
        self._accepts: list[bool] = []
        states: list[tuple[Regex, Past]] = [(start, tuple(bodies))]
        numbers = {states[0]: 0}
        for node, past in states:
            self._past = dict(zip(bodies, past, strict=True))
            self._accepts.append(self._may_end(node))
            self._moves.append([])
            for (char, _), *_ in self._classes:
                rest = self._after(node, char)
                state = rest, past if rest is NOTHING else tuple(self._after(p, char) for p in past)
                if state not in numbers:
                    numbers[state] = len(states)
                    states.append(state)
                self._moves[-1].append(numbers[state])

    def regex(self) -> Regex:
        """Eliminates the states one by one, those with the fewest paths through them first."""
        group = self._equivalent_states()
        entry, end = -1, -2
        out: dict[int, dict[int, Regex]] = {entry: {group[0]: EMPTY}}
        for state, number in {g: i for i, g in enumerate(group)}.items():
            edges = out[state] = {end: EMPTY} if self._accepts[number] else {}
            for ranges, target in zip(self._classes, self._moves[number], strict=True):
                known = edges.get(group[target], NOTHING)
                edges[group[target]] = tree.either(known, tree.chars(ranges))
        into: dict[int, set[int]] = {state: set() for state in (*out, end)}
        for state, edges in out.items():
            for target in edges:
                into[target].add(state)
        while len(out) > 1:
            self._budget.spend(len(out) // 16)
            state = min(out.keys() - {entry}, key=lambda s: (len(into[s]) * len(out[s]), -s))
            edges = out.pop(state)
            loop = tree.repeat(edges.pop(state, NOTHING))
            for source in into[state] & out.keys():
                before = out[source].pop(state)
                for target, after in edges.items():
                    self._budget.spend(4)
                    path = tree.sequence(before, loop, after)
                    out[source][target] = tree.either(out[source].get(target, NOTHING), path)
                    into[target].add(source)
            for target in edges:
                into[target].discard(state)
        return out[entry].get(end, NOTHING)

    def _equivalent_states(self) -> list[int]:
        """Numbers the states so that those which accept the same texts are equal."""
        group = list(map(int, self._accepts))
        while True:
            self._budget.spend(len(group) // 4)
            numbers: dict[tuple[int, ...], int] = {}
            finer = [
                numbers.setdefault((own, *(group[target] for target in moves)), len(numbers))
                for own, moves in zip(group, self._moves, strict=True)
            ]
            if finer == group:
                return group
            group = finer

    def _after(self, node: Regex, char: int) -> Regex:
        if not node.has_lookarounds:
            return self._plain.after(node, char)
        self._budget.spend(1 + len(node.parts) // 16 if isinstance(node, Sequence) else 1)
        match node:
            case Sequence(parts):
                options, guard = [], ANYTHING
                for i, part in enumerate(parts):
                    if (rest := self._after(part, char)) is not NOTHING:
                        pending = tree.ahead(self._after(guard, char))
                        options.append(tree.sequence(pending, rest, *parts[i + 1 :]))
                    if (guard := tree.both(guard, self._guard(part))) is NOTHING:
                        break
                return tree.either(*options)
            case Repeat(body, low, high) if low > 1:  # some rounds may match nothing here
                pending = tree.ahead(self._after(self._guard(body), char))
                fewer = tree.repeat(body, 0, high - 2)
                skipped = tree.sequence(pending, self._after(body, char), fewer)
                return tree.either(skipped, derive(node, char, self._after))
        return derive(node, char, self._after)

    def _guard(self, node: Regex) -> Regex:
        """The rests of the text before which a node can match nothing."""
        if node.has_lookarounds:
            match node:
                case Ahead(body):
                    return body
                case Behind(body, negated):
                    guard = self._guard(self._past[body])
                    return tree.complement(guard) if negated else guard
                case Sequence(parts):
                    return tree.both(*map(self._guard, parts))
                case Either(parts):
                    return tree.either(*map(self._guard, parts))
                case Repeat(body, low) if low:
                    return self._guard(body)
        return ANYTHING if node.nullable else NOTHING

    def _may_end(self, node: Regex) -> bool:
        if node.has_lookarounds:
            match node:
                case Behind(body, negated):
                    return self._may_end(self._past[body]) != negated
                case Not(body):
                    return not self._may_end(body)
                case Ahead() | Sequence() | Both():
                    return all(map(self._may_end, tree.children(node)))
                case Either(parts):
                    return any(map(self._may_end, parts))
                case Repeat(body, low) if low:
                    return self._may_end(body)
        return node.nullable
