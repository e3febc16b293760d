"""The sequences of members that an array or an object may have."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from llm_text.grammar.regex.tree import Regex
from llm_text.grammar.schema.nodes import TRUE, Node
from llm_text.grammar.schema.solver import Solver, term_of
from llm_text.grammar.schema.values import Formula, Rule, Term

_PARAMETER_BITS = 64  # of a rule in llguidance
IsPossible = Callable[[Term], bool]
KeyT = TypeVar("KeyT", bound=Hashable)


class Member(NamedTuple):
    """A property, or with no keys an item."""

    keys: Regex | None
    term: Term


@dataclass
class Unordered:
    """Members that come at most once each, and `extras` that come any number of times.

    A member may come once those required before it have. So a model that has passed over an
    optional property can still write it. Extras wait for all that are required, or a weak model
    might never get to those.
    """

    members: list[tuple[Member, bool]]  # with whether each is required
    extras: list[Member]
    low: int = 0  # members that are not required
    high: float = math.inf
    is_distinct: bool = False  # the guard must keep the keys of extras apart

    @property
    def fits_a_parameter(self) -> bool:
        """Whether there is a bit for each optional member, and room for two counters."""
        required = sum(is_required for _, is_required in self.members)
        bits = len(self.members) - required + required.bit_length() + self.counted.bit_length()
        return bits <= _PARAMETER_BITS

    @property
    def counted(self) -> int:
        """How far members that are not required must be counted."""
        return self.low if self.high == math.inf else int(self.high)

    def terms(self) -> Iterator[Term]:
        yield from (member.term for member, _ in self.members)
        yield from (member.term for member in self.extras)

    def pruned(self, is_possible: IsPossible) -> "Unordered | None":
        """It without what can never be finished, or None if that is all of it."""
        if not all(is_possible(member.term) for member, needed in self.members if needed):
            return None
        members = [m for m in self.members if m[1] or (self.high and is_possible(m[0].term))]
        extras = [member for member in self.extras if self.high and is_possible(member.term)]
        room = math.inf if extras else sum(not needed for _, needed in members)
        if self.low > min(room, self.high):
            return None
        high = self.high if self.high < room else math.inf
        return Unordered(members, extras, self.low, high, self.is_distinct and bool(extras))


@dataclass
class State:
    """A place between two members."""

    is_first: bool
    accepts: bool = False
    edges: list[tuple[Member | None, int]] = field(default_factory=list)  # None reads nothing
    # In place of those: from `low` to `high` such members, and then the end.
    tail: list[Member] = field(default_factory=list)
    low: int = 0
    high: float = math.inf


@dataclass
class Automaton:
    """Members in a fixed order. State 0 is the start."""

    states: dict[int, State]
    is_distinct: bool = False  # the guard must keep items, or keys, apart

    def terms(self) -> Iterator[Term]:
        for state in self.states.values():
            yield from (member.term for member, _ in state.edges if member)
            yield from (member.term for member in state.tail)

    def pruned(self, is_possible: IsPossible) -> "Automaton | None":
        """It without what can never be finished, or None if that is all of it."""
        states, sources = dict[int, State](), dict[int, list[int]]()
        for number, old in self.states.items():
            edges = [edge for edge in old.edges if not edge[0] or is_possible(edge[0].term)]
            tail = [member for member in old.tail if old.high and is_possible(member.term)]
            accepts = old.accepts or bool(old.tail and not old.low)
            states[number] = State(old.is_first, accepts, edges, tail, old.low, old.high)
            for _, target in edges:
                sources.setdefault(target, []).append(number)
        pending = [number for number, state in states.items() if state.accepts or state.tail]
        live = set(pending)
        while pending:
            pending += (new := set(sources.get(pending.pop(), ())) - live)
            live |= new
        for state in states.values():
            state.edges = [edge for edge in state.edges if edge[1] in live]
        kept = {number: state for number, state in states.items() if number in live}
        return Automaton(kept, self.is_distinct) if 0 in live else None


Layout = Unordered | Automaton


class Explorer(Generic[KeyT]):
    """Numbers the states of an automaton as they are found, and yields each once."""

    def __init__(self, start: KeyT) -> None:
        self._keys, self._numbers = [start], {start: 0}

    def number(self, key: KeyT) -> int:
        if (number := self._numbers.setdefault(key, len(self._keys))) == len(self._keys):
            self._keys.append(key)
        return number

    def __iter__(self) -> Iterator[tuple[int, KeyT]]:
        return enumerate(self._keys)


def cases(
    solver: Solver, term: Term, condition: Formula, asked_by: Callable[[Rule], list[Node]]
) -> list[tuple[Term, Formula]]:
    """Splits a member's values by the rules that they break, with what is left of the condition."""
    if condition is not True and solver.is_empty(term):
        return []
    asking: dict[Node, dict[Rule, bool]] = {}  # the rules that fail with each node
    for rule in solver.rules_in(condition):
        for node in asked_by(rule):
            if node is not TRUE and node not in term:
                asking.setdefault(node, {})[rule] = False
    # The rules that no value can meet fail together, as all but one do for a discriminator.
    hopeless = [node for node in asking if solver.is_empty(term_of((*term, node)))]
    lost = {rule: False for node in hopeless for rule in asking.pop(node)}
    condition = solver.assigned(condition, lost)
    found: list[tuple[Term, Formula]] = [] if condition is False else [(term, condition)]
    for node, failed in asking.items():
        before, found = found, []
        for term, left in before:
            solver.budget.spend(2)
            if (broken := solver.assigned(left, failed)) == left:
                found.append((term, left))
                continue
            passing = term_of((*term, node))
            failing = term_of((*term, node.negation))
            if not solver.is_empty(passing):
                found.append((passing, left))
            if broken is not False and not solver.is_empty(failing):
                found.append((failing, broken))
    return found
