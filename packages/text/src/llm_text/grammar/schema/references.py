"""Finds the part of a schema that a reference names."""

from collections import deque
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from llm_text.grammar.budget import Budget, Unenforceable
from llm_text.grammar.schema.operands import KEYWORDS

_DATA = ("const", "default", "enum", "examples")  # their values are no schemas
_NAMED = ("properties", "patternProperties", "definitions", "$defs")  # their keys are no keywords
_SHOWN_CHARS = 200  # of a place, or a long name would be copied for all that is below it
_ROOT = "https://root.invalid/"  # only so that relative identifiers can be joined


class Part(NamedTuple):
    """A subschema, and where it is."""

    schema: Any
    place: str  # the end of a JSON pointer
    base: str  # the URI that its references are relative to, before its own identifier


class References:
    """The identifiers and anchors of one document. Nothing is ever fetched."""

    def __init__(self, root: Any, id_keyword: str, ignores_siblings: bool, budget: Budget) -> None:
        self._budget = budget
        self.root = Part(root, "#", _ROOT)
        self._id_keyword = id_keyword
        self._ignores_siblings = ignores_siblings
        self._root_uri = self.base_within(root, _ROOT)

    def base_within(self, schema: Any, base: str) -> str:
        """The base URI inside a subschema."""
        name = schema.get(self._id_keyword) if isinstance(schema, dict) else None
        if not isinstance(name, str) or (self._ignores_siblings and "$ref" in schema):
            return base
        return self._joined(base, name)

    def find(self, keyword: str, reference: str, base: str) -> Part:
        """Follow `$ref`, `$dynamicRef` or `$recursiveRef`."""
        name, _, fragment = reference.partition("#")
        uri, fragment = self._joined(base, name), unquote(fragment)
        # Generators give every property an identifier, and still mean the whole document.
        for document in dict.fromkeys([uri, uri if name else self._root_uri]):
            if target := self._within(document, fragment):
                return target if keyword == "$ref" else self._outermost(keyword, target, fragment)
        raise Unenforceable(keyword, f"{reference[:100]!r} is not a place in this schema")

    def _within(self, uri: str, fragment: str) -> Part | None:
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{uri}#{fragment}")
        if (found := self.root if uri == self._root_uri else self._named.get(uri)) is None:
            return None
        schema, place, base = found
        try:
            for escaped in fragment.split("/")[1:]:
                key = escaped.replace("~1", "/").replace("~0", "~")
                base = self.base_within(schema, base)
                schema = schema[int(key) if isinstance(schema, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return Part(schema, below(place, fragment[1:]) if fragment else place, base)

    def _outermost(self, keyword: str, target: Part, fragment: str) -> Part:
        """The target of a dynamic reference, if the way to the reference cannot change it."""
        is_recursive = keyword == "$recursiveRef"
        anchor, value = ("$recursiveAnchor", True) if is_recursive else ("$dynamicAnchor", fragment)
        if not isinstance(target.schema, dict) or target.schema.get(anchor) != value:
            return target
        self._budget.spend(len(self._named) // 16)
        anchored = {id(p.schema): p for p in self._named.values() if p.schema.get(anchor) == value}
        for part in anchored.values():
            if len(anchored) == 1 or self.base_within(part.schema, part.base) == self._root_uri:
                return part
        raise Unenforceable(keyword, "its target depends on the way to it")

    @cached_property
    def _named(self) -> dict[str, Part]:
        """The subschemas that have an identifier or an anchor, by their URIs."""
        named, pending = dict[str, Part](), deque([self.root])
        while pending:
            schema, place, base = part = pending.pop()
            if isinstance(schema, list):
                pending += (Part(item, below(place, str(i)), base) for i, item in enumerate(schema))
            if not isinstance(schema, dict):
                continue
            inner = self.base_within(schema, base)
            named.setdefault(inner, part)
            old_anchor = str(schema.get(self._id_keyword, "")).partition("#")[2]
            for anchor in old_anchor, schema.get("$anchor"), schema.get("$dynamicAnchor"):
                if anchor and isinstance(anchor, str):
                    self._budget.spend(len(inner) // 64)
                    named.setdefault(f"{inner}#{anchor}", part)
            for key, value in schema.items():
                if key in _NAMED and isinstance(value, dict):
                    paths = (below(place, f"{key}/{step(name)}") for name in value)
                    pending += (
                        Part(v, p, inner) for v, p in zip(value.values(), paths, strict=True)
                    )
                elif key not in _DATA and isinstance(value, dict | list):
                    # What is under an unknown keyword may be no schema, and so comes last.
                    add = pending.append if key in KEYWORDS else pending.appendleft
                    add(Part(value, below(place, step(key)), inner))
        return named

    def _joined(self, base: str, name: str) -> str:
        self._budget.spend(len(name) // 256)
        if not (name := name.partition("#")[0]):
            return base
        self._budget.spend(1 + (len(base) + len(name)) // 64)
        try:
            return urljoin(base, name)
        except ValueError:  # it is no URI, and so can only equal itself
            return name


def step(name: str) -> str:
    """A name as a JSON pointer has it."""
    return name.replace("~", "~0").replace("/", "~1")


def below(place: str, path: str) -> str:
    """A place within another, as text that can be encoded."""
    result = f"{place}/{path}"[-_SHOWN_CHARS:]
    return result if result.isascii() else result.encode(errors="replace").decode()
