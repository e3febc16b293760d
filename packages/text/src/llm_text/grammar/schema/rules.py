"""Writes the rules of the JSON texts that satisfy a schema. None of them can reach a dead end."""

import math
from functools import reduce

from llm_proto import grammar as marks
from llm_text.grammar.budget import Unenforceable
from llm_text.grammar.lark import LarkWriter
from llm_text.grammar.regex.tree import ANY_CHAR, NOTHING, Repeat
from llm_text.grammar.schema.arrays import array_layout
from llm_text.grammar.schema.layouts import Automaton, Layout, Member, State, Unordered
from llm_text.grammar.schema.numbers import ANY_DECIMAL, needs_guard, number_terminal, with_bounds
from llm_text.grammar.schema.objects import is_closed_by_default, object_layout
from llm_text.grammar.schema.reader import Node
from llm_text.grammar.schema.solver import Solver
from llm_text.grammar.schema.values import Term, Values

MAX_SYMBOLS = 56_000  # llguidance can number 65,525, and the tags around schemas need some
Containers = list[tuple[str, Layout]]  # each with its two brackets


class JsonLanguage:
    """All the sets of values that a schema leads to, without what can never be finished."""

    def __init__(self, root: Node, solver: Solver, allows_extra_keys: bool) -> None:
        self.solver, self._allows_extra_keys = solver, allows_extra_keys
        self.root = solver.values((root,))
        self.containers: dict[Values, Containers] = {}
        self._discover()
        self._prune()
        if self.root not in self.containers and not allows_extra_keys:
            self._allows_extra_keys, self.containers = True, {}
            self._discover()
            self._prune()
        if self.root not in self.containers:
            solver.place = "#"
            raise Unenforceable("schema", "no value satisfies it")

    def _discover(self) -> None:
        solver, pending = self.solver, [(self.root, "#")]
        seen = set[Term]()
        for values, place in pending:
            if values in self.containers:
                continue
            solver.place = place
            found: Containers = [("[]", array_layout(solver, shape)) for shape in values.arrays]
            found += (("{}", layout) for layout in self._objects(values))
            self.containers[values] = found
            for term in (term for _, layout in found for term in layout.terms()):
                if term not in seen:
                    seen.add(term)
                    pending.append((solver.values(term), term[0].place))

    def _objects(self, values: Values) -> list[Layout]:
        """Where a closed object cannot be valid, and no other can, it gets extra keys after all."""
        solver, layouts = self.solver, list[Layout]()
        closed = [not self._allows_extra_keys and is_closed_by_default(s) for s in values.objects]
        for shape, is_closed in zip(values.objects, closed, strict=True):
            layout = object_layout(solver, shape, is_closed)
            is_plain = shape.condition is True and not shape.size[0]
            if is_plain or layout.pruned(lambda term: not solver.is_empty(term)):
                layouts.append(layout)
        if layouts or not any(closed):
            return layouts
        return [object_layout(solver, shape, False) for shape in values.objects]

    def _prune(self) -> None:
        possible = {values for values in self.containers if values.has_scalars}

        def is_possible(term: Term) -> bool:
            return self.solver.values(term) in possible

        def pruned(values: Values) -> Containers:
            self.solver.budget.spend(len(self.containers[values]))
            layouts = (
                (kind, layout.pruned(is_possible)) for kind, layout in self.containers[values]
            )
            return [(kind, layout) for kind, layout in layouts if layout]

        unknown = [values for values in reversed(self.containers) if values not in possible]
        while True:
            known = len(possible)
            for values in unknown:
                if values not in possible and pruned(values):
                    possible.add(values)
            if len(possible) == known:
                break
        self.containers = {v: pruned(v) for v in self.containers if v in possible}


class JsonRules:
    """Writes one schema's rules, with at most `whitespace` characters between two of its tokens."""

    def __init__(self, language: JsonLanguage, writer: LarkWriter, whitespace: int) -> None:

        self._language, self._writer = language, writer
        self._space = rf"[ \n\t]{{0,{whitespace}}}"
        self._comma, self._colon = (
            writer.lexeme(f"/{self._space},{self._space}/"),
            writer.lexeme(f"/:{self._space}/"),
        )
        self._symbols: dict[Values, str] = {}
        self._pending: list[Values] = []
        containers = language.containers
        guarded = (one for values in containers for one in values.numbers if needs_guard(one))
        self._ranges = {one: writer.range_index(with_bounds(one)) for one in guarded}
        language.solver.budget.spend(len(self._ranges) ** 2 // 16)
        self._has_distinct = any(
            layout.is_distinct for found in containers.values() for _, layout in found
        )

    def write(self) -> str:
        """Returns the symbol of a whole value."""
        root, grammar = self._language.root, self._writer.grammar
        start = self._symbol(root)
        for values in self._pending:
            options = self._scalars(values)
            for brackets, layout in self._language.containers[values]:
                opening = self._writer.lexeme(rf"/\{brackets[0]}{self._space}/")
                if isinstance(layout, Unordered):
                    rests = self._unordered(layout, brackets[1])
                else:
                    rests = self._automaton(layout, brackets[1])
                options += (f"{opening} {rest}" for rest in rests)
                if layout.is_distinct:
                    options.append(f"{opening} {self._writer.lexeme(marks.MEMBERS_DIFFER)}")
            self._writer.define(self._symbols[values], *options)
            if self._writer.symbols > MAX_SYMBOLS:
                raise Unenforceable("size", f"the grammar has over {MAX_SYMBOLS:,} symbols")
        if not (self._ranges or self._has_distinct):
            return start
        grammar.needs_guard = True
        grammar.has_bare_numbers |= any(map(needs_guard, root.numbers))
        return self._writer.rule(start, self._writer.lexeme(marks.JSON_BEGINS))

    def _symbol(self, values: Values) -> str:
        if (symbol := self._symbols.get(values)) is None:
            is_marked = self._ranges or self._has_distinct
            if not (values.arrays or values.objects or is_marked):
                options = self._scalars(values)
                symbol = options[0] if len(options) == 1 else self._writer.rule(*options)
            else:
                symbol = self._writer.name()
                self._pending.append(values)
            self._symbols[values] = symbol
        return symbol

    def _scalars(self, values: Values) -> list[str]:
        writer, strings = self._writer, values.strings
        options = [writer.lexeme(f'"{literal}"') for literal in sorted(values.literals)]
        if strings is not NOTHING:
            options.append(writer.string(strings))
            is_free = isinstance(strings, Repeat) and strings.body == ANY_CHAR
            if self._has_distinct and is_free and strings.longest == math.inf:
                options.append(writer.lexeme(marks.ENDLESS_STRING))
        if easy := [number_terminal(one) for one in values.numbers if one not in self._ranges]:
            self._language.solver.budget.spend(len(easy) // 4)
            options.append(self._outside(None) + writer.lexeme(" | ".join(easy)))
        for index in (self._ranges[one] for one in values.numbers if one in self._ranges):
            options.append(self._outside(index) + writer.lexeme(ANY_DECIMAL))
            options.append(writer.lexeme(marks.in_range(index)))
        return options

    def _outside(self, own: int | None) -> str:
        """The marks that may precede a number: it need not be in any range but its own."""
        others = [marks.not_in_range(index) for index in self._ranges.values() if index != own]
        choice = " | ".join(map(self._writer.lexeme, others))
        return f"{self._writer.repeated(choice)} " if others else ""

    def _member(self, member: Member, may_repeat: bool = False) -> str:
        value = self._symbol(self._language.solver.values(member.term))
        if member.keys is not None:
            return f"{self._writer.string(member.keys)} {self._colon} {value}"
        if may_repeat and self._has_distinct:
            return f"{value} {self._writer.repeated(self._writer.lexeme(marks.REPEATED), 0, 1)}"
        return value

    def _any_of(self, members: list[Member], may_repeat: bool = False) -> str:
        options = [self._member(member, may_repeat) for member in members]
        return options[0] if len(options) == 1 else self._writer.rule(*options)

    def _closing(self, bracket: str, is_first: bool = False) -> str:
        return self._writer.lexeme(f'"{bracket}"' if is_first else rf"/{self._space}\{bracket}/")

    def _automaton(self, layout: Automaton, bracket: str) -> list[str]:
        """The alternatives for what follows the opening bracket."""
        writer, may_repeat = self._writer, not layout.is_distinct
        names = {number: writer.name() for number in layout.states if number}
        for number, state in reversed(layout.states.items()):
            comma = "" if state.is_first else f"{self._comma} "
            options = [self._closing(bracket, state.is_first)] if state.accepts else []
            if state.tail:
                member = self._any_of(state.tail, may_repeat)
                more = f"{self._comma} {member}", max(state.low - 1, 0), state.high - 1
                others = f"{writer.repeated(*more)} " if state.high > 1 else ""
                options.append(f"{comma}{member} {others}{self._closing(bracket)}")
            for edge, target in state.edges:
                if target != number:
                    written = f"{comma}{self._member(edge, may_repeat)} " if edge else ""
                    options.append(written + names[target])
            # A repeat is left-recursive, and so costs the same at any length.
            if loops := [edge for edge, target in state.edges if edge and target == number]:
                loop = writer.repeated(comma + self._any_of(loops, may_repeat))
                options = [f"{loop} {writer.rule(*options)}"]
            if number:
                writer.define(names[number], *options)
        return options

    def _unordered(self, layout: Unordered, bracket: str) -> list[str]:
        """The same, by rules with a parameter.

        It has a bit for each optional member, then counts the required ones, then all others.
        """
        writer, comma, closing = self._writer, self._comma, self._closing(bracket)
        required = sum(is_required for _, is_required in layout.members)
        optional = len(layout.members) - required
        options = [] if required or layout.low else [self._closing(bracket, True)]
        if not (optional or layout.extras):
            members = f" {comma} ".join(self._member(member) for member, _ in layout.members)
            return [f"{members} {closing}"] if required else options
        if not (layout.members or layout.counted):
            return self._automaton(Automaton({0: State(True, True, tail=layout.extras)}), bracket)
        end = optional + required.bit_length()
        stage, others = f"[{optional}:{end}]", f"[{end}:{end + layout.counted.bit_length()}]"
        has_room = [f"lt({others},{layout.counted})"] if layout.high < math.inf else []
        has_required = [f"eq({stage},{required})"] * bool(required)
        member, rest = writer.name(), writer.name()
        after_other = writer.name() if layout.counted else rest
        if layout.counted:
            # With no condition, llguidance 1.9 inlines this rule and loses one of two changes.
            writer.define(f"{after_other}::_", f"{rest}::incr({others}) %if ge({others},0)")
        choices, passed, bit = [], 0, 0
        for one, is_required in layout.members:
            if is_required:
                then, conditions = f"{rest}::incr({stage})", [f"eq({stage},{passed})"]
            else:
                then, conditions = f"{after_other}::set_bit({bit})", [f"bit_clear({bit})"]
                conditions += has_room + [f"ge({stage},{passed})"] * bool(passed)
            choices.append(_only_if(f"{self._member(one)} {then}", conditions))
            passed, bit = passed + is_required, bit + (not is_required)
        extra, loop = self._any_of(layout.extras) if layout.extras else "", ""
        if extra and layout.counted:
            choices.append(_only_if(f"{extra} {after_other}::_", has_required + has_room))
        elif extra:
            loop = writer.rule(writer.repeated(f"{comma} {extra}")) + " "
            options += [] if required else [f"{extra} {rest}::0x0"]
        has_enough = [f"ge({others},{layout.low})"] * bool(layout.low)
        endings = [_only_if(loop + closing, has_required + has_enough)]
        if choices:
            writer.define(f"{member}::_", *choices)
            options.append(f"{member}::0x0")
            going_on = f"{comma} {member}::_"
            if required:
                endings.append(_only_if(going_on, [f"lt({stage},{required})"]))
            if extra and layout.counted:
                endings.append(_only_if(going_on, has_required + has_room))
            elif optional:
                some_left = f"not(is_ones([0:{optional}]))"
                endings.append(_only_if(loop + going_on, [*has_required, *has_room, some_left]))
        writer.define(f"{rest}::_", *endings)
        return options


def _only_if(alternative: str, conditions: list[str]) -> str:
    if not conditions:
        return alternative
    return f"{alternative} %if {reduce(lambda a, b: f'and({a},{b})', conditions)}"
