"""A subschema once it has been read: only the keywords that assert."""

from fractions import Fraction
from typing import Any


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


def scalar_constants(node: Node) -> frozenset[str | Fraction] | None:
    """The strings and numbers of a subschema's `const` or `enum`, if it has no other values."""
    values = node.rules.get("const", node.rules.get("enum"))
    if values is None or any(isinstance(value, Node) for value in values):
        return None
    return frozenset(value if isinstance(value, str) else value[0] for value in values)
