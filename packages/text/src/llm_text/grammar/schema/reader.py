"""Reads a schema of any draft from 4 to 2020-12 into nodes of the keywords that assert."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

from llm_text.grammar.budget import MAX_STEPS, Budget, Unenforceable
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.lookarounds import without_lookarounds
from llm_text.grammar.regex.parser import parse
from llm_text.grammar.regex.tree import Regex
from llm_text.grammar.schema import string_formats
from llm_text.grammar.schema.references import Part, References

MAX_DEPTH = 64
MAX_VALUES = 10_000  # of one enum
MAX_PATTERN_CHARS = 8192
MAX_DIGITS = 64  # of a whole number that is no double
TYPES = frozenset(["object", "array", "string", "integer", "number", "boolean", "null"])
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Each of these is wrong, and not just looser, if a schema below it has lost a keyword.
_NEEDS_EXACT = ("not", "if", "oneOf", "maxContains", "unevaluatedItems", "unevaluatedProperties")
# The same, if it has lost this neighbour.
_DEPENDS_ON = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
}


class Node:
    """A subschema's keywords, in the spelling of 2020-12. Equal subschemas share one node."""

    __slots__ = ("_negation", "is_loosened", "place", "rules")

    def __init__(self, rules: dict[str, Any], place: str = "#", is_loosened: bool = False) -> None:
        self.rules = rules
        self.place = place
        self.is_loosened = is_loosened  # it has lost a keyword
        self._negation: Node | None = None

    @property
    def negation(self) -> "Node":
        if self._negation is None:
            self._negation = Node({"not": self}, self.place)
        return self._negation


TRUE, FALSE = Node({}), Node({"type": frozenset()})
Skipped = list[tuple[str, str]]  # places, each with a keyword


class Refusal(Exception):
    """An `Unenforceable`, with its place in the schema."""

    def __init__(self, place: str, cause: Unenforceable) -> None:
        super().__init__(f"in the schema at {place[-200:]}, {cause}")
        self.keyword = cause.keyword


class Reader:
    """Reads one schema.

    With `skipped`, it leaves out and lists there what it cannot enforce, and the keywords in
    `ignored`. The result then allows more than the schema, and never less.
    """

    def __init__(
        self, root: Any, budget: Budget, skipped: Skipped | None, ignored: Collection[str] = ()
    ) -> None:
        dialect = str(root.get("$schema")) if isinstance(root, dict) else ""
        draft = re.search(r"draft-0([3-7])", dialect)
        self._ignores_siblings = bool(draft)  # of a $ref
        id_keyword = "id" if draft and draft[1] < "6" else "$id"
        self._references = References(root, id_keyword, self._ignores_siblings)
        self._budget, self._skipped, self._ignored = budget, skipped, ignored
        self._nodes: dict[tuple[tuple[str, Any], ...], Node] = {(): TRUE}
        self._targets: dict[int, Node] = {}  # by the identity of the subschema
        self._pending: list[tuple[Node, Part]] = []
        self._patterns: set[str] = set()
        self._place = "#"

    def read(self) -> Node:
        """Raises `Refusal`."""
        try:
            root = self._target(self._references.root)
            while self._pending:
                node, part = self._pending.pop()
                node.rules["allOf"] = (self._node(*part, 0),)
        except Unenforceable as error:
            raise Refusal(self._place, error) from None
        if self._skipped:
            self._loosen_dependents(self._skipped)
        return root

    def _target(self, part: Part) -> Node:
        """A node that will stand for a part. It is read later, since references form circles."""
        if (node := self._targets.get(id(part.schema))) is None:
            node = self._targets[id(part.schema)] = Node({}, part.place)
            self._pending.append((node, part))
        return node

    def _node(self, schema: Any, place: str, base: str, depth: int) -> Node:
        self._place = place
        self._budget.spend()
        if isinstance(schema, bool):
            return TRUE if schema else FALSE
        if not isinstance(schema, dict):
            raise Unenforceable("type", f"a schema must be an object, and not {_shown(schema)}")
        if depth > MAX_DEPTH:
            raise Unenforceable("nesting", f"it is over {MAX_DEPTH} deep")
        base = self._references.base_within(schema, base)
        if self._ignores_siblings and "$ref" in schema:
            schema = {"$ref": schema["$ref"]}

        def child(part: Any, path: str) -> Node:
            try:
                return self._node(part, f"{place}/{path}", base, depth + 1)
            except Unenforceable as error:
                if self._skipped is None or error.keyword == "size":
                    raise
                self._skipped.append((f"{place}/{path}", error.keyword))
                return self._shared({}, place, is_loosened=True)

        rules: dict[str, Any] = {}
        lost: list[str] = []
        for keyword, value in schema.items():
            if keyword not in KEYWORDS:
                continue
            self._place = place
            try:
                if keyword in self._ignored and keyword != "oneOf":
                    lost.append(keyword)
                elif keyword in _REFERENCES:
                    part = self._references.find(keyword, _expect(keyword, value, str), base)
                    rules[keyword] = self._target(part)
                else:
                    rules.update(self._rules(keyword, value, schema, child))
            except Unenforceable as error:
                if self._skipped is None or error.keyword == "size":
                    raise
                lost.append(keyword)
        if tag := _discriminator(schema):
            rules["required"] = tuple(dict.fromkeys([*rules.get("required", ()), tag]))
        for keyword in list(rules) if self._ignored or lost else ():
            if keyword in self._ignored or any(k in lost for k in _DEPENDS_ON.get(keyword, ())):
                _loosen(rules, keyword)
                lost.append(keyword)
        if "patternProperties" in lost:
            rules["additionalProperties"] = TRUE
        if self._skipped is not None:
            self._skipped += ((place, keyword) for keyword in lost)
        return self._shared(rules, place, bool(lost))

    def _shared(self, rules: dict[str, Any], place: str, is_loosened: bool = False) -> Node:
        if len(rules) == 1 and "$ref" in rules and not is_loosened:
            target: Node = rules["$ref"]
            return target
        key = (*rules.items(), ("is_loosened", True)) if is_loosened else tuple(rules.items())
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(rules, place, is_loosened)
        return node

    def _rules(
        self, keyword: str, value: Any, schema: dict[str, Any], child: Callable[[Any, str], Node]
    ) -> dict[str, Any]:
        """What one keyword asserts. The values can be hashed."""

        def children(parts: Any) -> tuple[Node, ...]:
            listed = enumerate(_expect(keyword, parts, list))
            return tuple(child(part, f"{keyword}/{i}") for i, part in listed)

        match keyword:
            case "type":
                names = value if isinstance(value, list) else [value]
                if not all(isinstance(name, str) and name in TYPES for name in names):
                    raise Unenforceable(keyword, f"{_shown(value)} is not one of JSON's types")
                return {keyword: frozenset(names)}
            case "properties" | "patternProperties":
                named = _expect(keyword, value, dict)
                self._budget.spend(sum(map(len, named)) // 16)
                keys = map(self._pattern, named) if keyword == "patternProperties" else named
                parts = (child(part, f"{keyword}/{name}") for name, part in named.items())
                return {keyword: tuple(zip(keys, parts, strict=True))}
            case "required":
                names = _names(keyword, value)
                self._budget.spend(sum(len(name) + 4 for name in names) // 8)
                return {keyword: names}
            case "enum" | "const":
                values = [value] if keyword == "const" else _expect(keyword, value, list)
                return {keyword: self._constants(values, 0)}
            case "items" if isinstance(value, list):
                return {"prefixItems": children(value)}
            case "additionalItems":
                is_read = isinstance(schema.get("items"), list)
                return {"items": child(value, keyword)} if is_read else {}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                parts_read = children(value)
                is_enum = keyword == "oneOf" and _are_different_constants(parts_read)
                return {"anyOf" if is_enum and "anyOf" not in schema else keyword: parts_read}
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return {keyword: tuple(self._dependencies(keyword, value, child))}
            case "pattern":
                return {keyword: self._pattern(_expect(keyword, value, str))}
            case "format":
                if _expect(keyword, value, str) in string_formats.UNENFORCEABLE:
                    raise Unenforceable(keyword, f"{value} cannot be enforced while decoding")
                is_known = value in string_formats.FORMATS
                return {keyword: string_formats.strings_of(value)} if is_known else {}
            case "uniqueItems":
                return {keyword: True} if _expect(keyword, value, bool) else {}
            case "exclusiveMinimum" | "exclusiveMaximum" if isinstance(value, bool):  # draft 4
                bound = schema.get(keyword.removeprefix("exclusive").lower())
                return {keyword: _number(keyword, bound)} if value and bound is not None else {}
            case _ if keyword in _NUMBERS:
                self._budget.spend(2)
                if (number := _number(keyword, value)) <= 0 and keyword == "multipleOf":
                    raise Unenforceable(keyword, "it must be above 0")
                return {keyword: number}
            case _ if keyword in _COUNTS:
                if (count := _number(keyword, value)) < 0 or count.denominator != 1:
                    raise Unenforceable(keyword, "it must be a whole number, and not below 0")
                is_endless = count >= 2**31 - 1  # as no reply is that long
                if is_endless and keyword.startswith("min"):
                    raise Unenforceable(keyword, "no reply is that long")
                return {} if is_endless else {keyword: int(count)}
        return {keyword: child(value, keyword)}

    def _dependencies(
        self, keyword: str, value: Any, child: Callable[[Any, str], Node]
    ) -> Iterator[tuple[Node, Node]]:
        """Pairs of a condition and what follows from it."""
        for name, then in _expect(keyword, value, dict).items():
            has_name = {"type": frozenset(["object"]), "required": (name,)}
            part = {"required": then} if isinstance(then, list) else then
            yield self._shared(has_name, self._place), child(part, f"{keyword}/{name}")

    def _constants(self, values: list[Any], depth: int) -> tuple[Any, ...]:
        """Strings stay, numbers are fractions, and every other value is a node that allows it."""
        if len(values) > MAX_VALUES or depth > MAX_DEPTH:
            raise Unenforceable("enum", f"it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        self._budget.spend(sum(len(v) + 1 for v in values if isinstance(v, str)) // 8)
        return tuple(v if isinstance(v, str) else self._constant(v, depth + 1) for v in values)

    def _constant(self, value: Any, depth: int) -> Any:
        def only(member: Any) -> Node:
            return self._shared({"enum": self._constants([member], depth)}, self._place)

        self._budget.spend()
        rules: dict[str, Any]
        if value is None or isinstance(value, bool):
            rules = {"literal": {None: "null", True: "true", False: "false"}[value]}
        elif isinstance(value, list):
            rules = {"type": frozenset(["array"]), "prefixItems": tuple(map(only, value))}
            rules |= {"minItems": len(value), "maxItems": len(value)}
        elif isinstance(value, dict):
            rules = {"type": frozenset(["object"]), "required": tuple(value)}
            rules["properties"] = tuple((name, only(member)) for name, member in value.items())
            rules["additionalProperties"] = FALSE
        else:
            return _number("enum", value), isinstance(value, int)
        return self._shared(rules, self._place)

    def _pattern(self, source: str) -> Regex:
        if len(source) > MAX_PATTERN_CHARS:
            raise Unenforceable("pattern", f"it is over {MAX_PATTERN_CHARS:,} characters")
        strings, steps = _containing(source)
        if source not in self._patterns:
            self._patterns.add(source)
            self._budget.spend(steps)
        if strings is None:
            raise Unenforceable("pattern", "its lookarounds need too large an automaton")
        return strings

    def _loosen_dependents(self, skipped: Skipped) -> None:
        nodes = [*self._nodes.values(), *self._targets.values()]
        parents: dict[Node, list[Node]] = {}
        for node in nodes:
            for below in _nodes_in(tuple(node.rules.values())):
                parents.setdefault(below, []).append(node)
        pending = [node for node in nodes if node.is_loosened]
        loose = set(pending)
        while pending:
            pending += (new := [p for p in parents.get(pending.pop(), ()) if p not in loose])
            loose.update(new)
        for node in nodes:
            for keyword in filter(node.rules.__contains__, _NEEDS_EXACT) if node in loose else ():
                operand = node.rules.get("contains" if keyword == "maxContains" else keyword)
                if keyword.startswith("unevaluated") or not loose.isdisjoint(_nodes_in(operand)):
                    _loosen(node.rules, keyword)
                    skipped.append((node.place, keyword))


def _discriminator(schema: dict[str, Any]) -> str | None:
    """The property by which OpenAPI and pydantic choose a branch. They fail without it."""
    match schema:
        case {"discriminator": {"propertyName": str(name)}} if {"oneOf", "anyOf"} & schema.keys():
            return name
    return None


def _loosen(rules: dict[str, Any], keyword: str) -> None:
    value = rules.pop(keyword)
    if keyword == "oneOf":
        rules["allOf"] = *rules.get("allOf", ()), Node({"anyOf": value})
    elif keyword == "unevaluatedProperties":
        rules.setdefault("additionalProperties", TRUE)


def _nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _nodes_in(member)


def scalar_constants(node: Node) -> frozenset[str | Fraction] | None:
    """The strings and numbers of a subschema's `const` or `enum`, if it has no other values."""
    values = node.rules.get("const", node.rules.get("enum"))
    if values is None or any(isinstance(value, Node) for value in values):
        return None
    return frozenset(value if isinstance(value, str) else value[0] for value in values)


def _are_different_constants(parts: tuple[Node, ...]) -> bool:
    """Whether a `oneOf` is an enum with titles, whose branches need not be compared in pairs."""
    listed = [constants for constants in map(scalar_constants, parts) if constants]
    return len(listed) == len(parts) and len(frozenset().union(*listed)) == sum(map(len, listed))


@lru_cache(512)  # requests repeat their patterns
def _containing(source: str) -> tuple[Regex | None, int]:
    """The strings in which a pattern matches, and the steps that it takes to find them."""
    budget = Budget(MAX_STEPS // 3)
    budget.spend(len(source) // 2)
    anywhere = tree.sequence(tree.ANYTHING, parse(source), tree.ANYTHING)
    try:
        return without_lookarounds(anywhere, budget), budget.spent
    except Unenforceable:
        return None, budget.spent


def _expect(keyword: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        name = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}[kind]
        raise Unenforceable(keyword, f"it must be {name}, and not {_shown(value)}")
    return value


def _names(keyword: str, value: Any) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in _expect(keyword, value, list)):
        raise Unenforceable(keyword, "it must list only strings")
    return tuple(dict.fromkeys(value))


def _number(keyword: str, value: Any) -> Fraction:
    if isinstance(value, int) and not isinstance(value, bool):
        if abs(value) >= 10**MAX_DIGITS:
            raise Unenforceable(keyword, f"a whole number has over {MAX_DIGITS} digits")
        return Fraction(value)
    if isinstance(value, float) and math.isfinite(value):
        return Fraction(repr(value))
    raise Unenforceable(keyword, f"it must be a finite number, and not {_shown(value)}")


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    return repr(value)[:40]


_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {
    end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")
}
KEYWORDS = {"type", "enum", "const", "pattern", "format", *_NUMBERS, *_COUNTS, *_REFERENCES}
KEYWORDS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
KEYWORDS |= {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
KEYWORDS |= {"uniqueItems", "properties", "patternProperties", "additionalProperties", "required"}
KEYWORDS |= {"propertyNames", "unevaluatedProperties", "dependencies", "dependentRequired"}
KEYWORDS |= {"dependentSchemas"}
