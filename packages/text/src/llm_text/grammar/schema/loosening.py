"""Leaves keywords out of a schema that is not strict, so that it allows more and never less."""

from collections.abc import Collection, Iterator
from typing import Any

from llm_text.grammar.schema.nodes import TRUE, Node
from llm_text.grammar.schema.operands import REFERENCES

Skipped = list[tuple[str, str]]  # places, each with a keyword
# Each of these is wrong, and not just looser, if a schema below it has lost a keyword.
_NEEDS_EXACT = ("not", "if", "oneOf", "maxContains", "unevaluatedItems", "unevaluatedProperties")
# The same, if it has lost this neighbour.
_DEPENDS_ON = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
}
# These may name properties, which an object that is closed by default would then lack.
_MAY_NAME = {"properties", "patternProperties", "required", "allOf", "anyOf", "if"}
_MAY_NAME |= {"dependencies", "dependentRequired", "dependentSchemas", *REFERENCES}


def loosen(rules: dict[str, Any], lost: list[str], ignored: Collection[str]) -> None:
    """Drops from one subschema what is ignored or rests on a lost keyword, and lists it as lost."""
    for keyword in list(rules):
        if keyword in ignored or any(k in lost for k in _DEPENDS_ON.get(keyword, ())):
            _drop(rules, keyword)
            lost.append(keyword)
    if not _MAY_NAME.isdisjoint(lost):
        rules.setdefault("additionalProperties", TRUE)


def loosen_dependents(nodes: list[Node], skipped: Skipped) -> None:
    """Drops each keyword that needs all of a subschema which has lost something."""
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
                _drop(node.rules, keyword)
                skipped.append((node.place, keyword))


def _drop(rules: dict[str, Any], keyword: str) -> None:
    value = rules.pop(keyword)
    if keyword == "oneOf":
        rules["allOf"] = *rules.get("allOf", ()), Node({"anyOf": value})
    elif keyword in ("unevaluatedProperties", "if"):
        rules.setdefault("additionalProperties", TRUE)


def _nodes_in(value: Any) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _nodes_in(member)
