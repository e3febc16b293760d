"""Rewrites a JSON schema into the part of the language that xgrammar really enforces.

xgrammar ignores much without a word. The result may allow less than the original, but never more.
What cannot be rewritten so is refused by name.
"""

import itertools
import math
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import checked
from llm_text.grammar.budget import SchemaBudget
from llm_text.grammar.combine import Schema, Unenforceable, both, types_of
from llm_text.grammar.numbers import BOUNDS, number_rules
from llm_text.grammar.strings import string_rules

MAX_DEPTH = 64
MAX_PARTS = 10_000  # subschemas, and values of one enum
_MOST_COUNTED = 64  # properties, under minProperties or maxProperties
_MOST_BRANCHES = 256  # of a oneOf

_Type = Literal["object", "array", "string", "integer", "number", "boolean", "null"]
_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Part = dict[str, Any] | bool
_Parts = Annotated[list[_Part], Meta(min_length=1)]
# The keywords that assert something, with their values' types, by the type that they are about.
_ABOUT: dict[str, dict[str, Any]] = {
    "object": {
        "properties": dict[str, _Part],
        "required": list[str],
        "additionalProperties": _Part,
        "patternProperties": dict[str, _Part],
        "propertyNames": dict[str, Any],
        "minProperties": _Count,
        "maxProperties": _Count,
    },
    "array": {"items": _Part, "prefixItems": _Parts, "minItems": _Count, "maxItems": _Count},
    "string": {"pattern": str, "format": str, "minLength": _Count, "maxLength": _Count},
    "number": dict.fromkeys([*BOUNDS, "multipleOf"], int | float),
}
_KEYWORDS: dict[str, Any] = {
    "type": _Type | Annotated[list[_Type], Meta(min_length=1)],
    "enum": Annotated[list[Any], Meta(min_length=1, max_length=MAX_PARTS)],
    "const": Any,
    "$ref": str,
    **dict.fromkeys(["allOf", "anyOf", "oneOf"], _Parts),
    **{key: kind for keywords in _ABOUT.values() for key, kind in keywords.items()},
}
_Keywords = TypedDict("_Keywords", _KEYWORDS, total=False)  # type: ignore[misc]
_REFUSED = {"not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_REFUSED |= {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
_PYTHON_TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "number"}
_PYTHON_TYPES |= {bool: "boolean", type(None): "null"}


def enforceable(schema: Any, field: str, budget: SchemaBudget) -> Schema:
    """Rewrite a schema, or raise an `InvalidRequest` that names the keyword and where it is."""
    rewriter = _Rewriter(schema, budget)
    try:
        return rewriter.run()
    except (Unenforceable, InvalidRequest) as error:
        cause, place = str(error).rstrip("."), rewriter.place[-200:]
        raise InvalidRequest(f"{field}: in the schema at {place}, {cause}.", field) from None


class _Rewriter:
    def __init__(self, root: Any, budget: SchemaBudget) -> None:
        self.place = "#"
        self._root = root
        self._budget = budget
        self._names: dict[str, str] = {}  # of the definitions, by reference
        self._pending: list[str] = []
        self._parts = 0

    def run(self) -> Schema:
        result, definitions = self._rewrite(self._root, "#", 0), {}
        while self._pending:
            reference = self._pending.pop()
            target = self._rewrite(self._flatten({"$ref": reference}, 0), reference, 0)
            definitions[self._names[reference]] = target
        return result | {"$defs": definitions} if definitions else result

    def _rewrite(self, part: Any, place: str, depth: int) -> Schema:
        self.place = place
        schema = self._read(part, depth)
        if schema.keys() == {"$ref"}:
            if (reference := schema["$ref"]) not in self._names:
                self._names[reference] = f"d{len(self._names)}"
                self._pending.append(reference)
            return {"$ref": f"#/$defs/{self._names[reference]}"}
        schema = self._flatten(schema, depth)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = self._branches(schema, keyword, depth)
                places = (f"{place}/{keyword}/{i}" for i in itertools.count())
                return {"anyOf": [self._rewrite(b, next(places), depth + 1) for b in branches]}
        if "enum" in schema or "const" in schema:
            return self._leaf({"enum": _values(schema)})
        implied = [kind for kind, keywords in _ABOUT.items() if keywords.keys() & schema.keys()]
        forms = [self._typed(schema, kind, place, depth) for kind in types_of(schema) or implied]
        return {"anyOf": forms} if len(forms) > 1 else forms[0] if forms else {}

    def _leaf(self, rules: Schema) -> Schema:
        self._budget.spend(len(ascii(rules)))
        return rules

    def _read(self, part: Any, depth: int) -> Schema:
        """Check a subschema, and return those of its keywords that assert something."""
        self._budget.spend()
        self._parts += 1
        if depth > MAX_DEPTH:
            raise Unenforceable("$ref or nesting", f"it is over {MAX_DEPTH} deep, or circular")
        if self._parts > MAX_PARTS:
            raise Unenforceable("size", f"it has over {MAX_PARTS:,} subschemas")
        if part is False:
            raise Unenforceable("false", "no value satisfies it")
        schema = {} if part is True else part
        if not isinstance(schema, dict):
            schema = checked("the schema", part, dict[str, Any])
        if refused := _REFUSED & schema.keys():
            raise Unenforceable(min(refused))
        if schema.get("uniqueItems") and schema.get("maxItems") not in (0, 1):
            raise Unenforceable("uniqueItems")
        keywords = _keywords(schema)
        for key in ("type", "required"):
            if isinstance(keywords.get(key), list):
                keywords[key] = list(dict.fromkeys(keywords[key]))
        return keywords

    def _flatten(self, schema: Schema, depth: int) -> Schema:
        """Merge a schema's own `$ref` and `allOf` into it."""
        result = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        parts = [("allOf", part) for part in schema.get("allOf", ())]
        parts += [("$ref", self._follow(schema["$ref"]))] if "$ref" in schema else []
        for keyword, part in parts:
            result = both(self._flatten(self._read(part, depth + 1), depth + 1), result, keyword)
        return result

    def _follow(self, reference: str) -> Any:
        target, (document, *steps) = self._root, unquote(reference).split("/")
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            if document == "#":
                return target
        except (LookupError, TypeError, ValueError):
            pass
        raise Unenforceable("$ref", f"{reference[:100]!r} is not a place in this schema")

    def _branches(self, schema: Schema, keyword: str, depth: int) -> list[Any]:
        rest, branches = {k: v for k, v in schema.items() if k != keyword}, schema[keyword]
        if len(branches) > (most := MAX_PARTS if keyword == "anyOf" else _MOST_BRANCHES):
            raise Unenforceable(keyword, f"it has over {most:,} branches")
        if any(_get(branch, "type") == "number" for branch in branches):
            # A Decimal, in some versions of pydantic: its string form has a lookahead.
            branches = [branch for branch in branches if not _is_decimal_text(branch)]
        if not rest and keyword == "anyOf":
            return list(branches)
        flat = [both(self._flatten(self._read(b, depth), depth), rest, keyword) for b in branches]
        if keyword == "anyOf":
            return flat
        # Values that are exclusive among all the leaves are so at each level too.
        leaves = [self._branches(b, keyword, depth + 1) if keyword in b else [b] for b in flat]
        return self._exclusive(list(itertools.chain(*leaves)), depth)

    def _exclusive(self, branches: list[Schema], depth: int) -> list[Schema]:
        """Prove that no value matches two branches, by their types or values or a property's."""
        if len(branches) > _MOST_BRANCHES:
            raise Unenforceable("oneOf", f"it has over {_MOST_BRANCHES} branches")
        objects = [branch for branch in branches if types_of(branch) == ["object"]]
        for name in objects[0].get("properties", {}) if len(objects) > 1 else ():
            tags = [self._read(b.get("properties", {}).get(name, True), depth) for b in objects]
            if self._disjoint([self._flatten(tag, depth) for tag in tags]):
                others = [branch for branch in branches if types_of(branch) != ["object"]]
                if self._disjoint([*others, {"type": "object"}]):
                    return [both(b, {"required": [name]}, "oneOf") for b in objects] + others
        if not self._disjoint(branches):
            raise Unenforceable("oneOf", "a value could match two branches; use anyOf")
        return branches

    def _disjoint(self, schemas: list[Schema]) -> bool:
        listed: list[set[object] | None] = []
        for schema in schemas:
            has_values = "enum" in schema or "const" in schema
            listed.append(set(map(_hashable, _values(schema))) if has_values else None)
            self._budget.spend()
        kinds = [{kind.replace("integer", "number") for kind in types_of(s)} for s in schemas]
        for i, (ours, our_kinds) in enumerate(zip(listed, kinds, strict=True)):
            self._budget.spend()
            for theirs, their_kinds in zip(listed[:i], kinds, strict=False):
                if ours is not None and theirs is not None:
                    if not ours.isdisjoint(theirs):
                        return False
                elif not (our_kinds and their_kinds and our_kinds.isdisjoint(their_kinds)):
                    return False
        return True

    def _typed(self, schema: Schema, kind: str, place: str, depth: int) -> Schema:
        self.place = place
        for noun in ("Length", "Items", "Properties"):
            if schema.get(f"min{noun}", 0) > schema.get(f"max{noun}", math.inf):
                raise Unenforceable(f"min{noun}", f"it is above max{noun}")
        if kind in ("integer", "number"):
            return self._leaf(number_rules(schema, kind))
        if kind == "string":
            return self._leaf({"type": kind, **string_rules(schema)})
        if kind == "array":
            return self._array(schema, place, depth + 1)
        return self._object(schema, place, depth + 1) if kind == "object" else {"type": kind}

    def _array(self, schema: Schema, place: str, depth: int) -> Schema:
        result = {"type": "array"} | {k: schema[k] for k in ("minItems", "maxItems") if k in schema}
        first = enumerate(schema.get("prefixItems", [])[: schema.get("maxItems")])
        if prefix := [self._rewrite(part, f"{place}/prefixItems/{i}", depth) for i, part in first]:
            result["prefixItems"] = prefix
        items = schema.get("items", True)
        return result | {
            "items": items is not False and self._rewrite(items, f"{place}/items", depth)
        }

    def _object(self, schema: Schema, place: str, depth: int) -> Schema:
        """Rewrite an object's keywords.

        If it names properties it gets no others: an escaped key could pose as a named one.
        """
        other, required = schema.get("additionalProperties", True), schema.get("required", [])
        named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        if other is False and set(required) - named.keys():
            raise Unenforceable("required", "it names a property that is not allowed")
        self._budget.spend(sum(map(len, [*named, *required])))
        has_names = bool(named or required)  # one that is forbidden must not come as another
        named = {name: part for name, part in named.items() if part is not False} | {
            name: named.get(name, other) for name in required
        }
        counts: Schema = {k: schema[k] for k in ("minProperties", "maxProperties") if k in schema}
        if len(patterns) + has_names + ("propertyNames" in schema) > 1:
            keyword = "patternProperties" if patterns else "propertyNames"
            raise Unenforceable(keyword, "it must be the only rule on the names of properties")
        if counts and len(named) > _MOST_COUNTED:
            raise Unenforceable(min(counts), f"it works on at most {_MOST_COUNTED} properties")
        if not named and counts.get("minProperties", 0) > 1:
            raise Unenforceable("minProperties", "unnamed properties could repeat")
        result = {"type": "object", "additionalProperties": False, **counts}
        if has_names or ("properties" in schema and "additionalProperties" not in schema):
            parts = {
                n: self._rewrite(p, f"{place}/properties/{n}", depth) for n, p in named.items()
            }
            return result | {"properties": parts, "required": required}
        for pattern, part in patterns.items():
            names = string_rules({"pattern": pattern})["pattern"]
            rewritten = self._rewrite(part, f"{place}/patternProperties", depth)
            return result | {"patternProperties": {names: rewritten}}
        if "propertyNames" in schema and other is not False:
            rule = {"allOf": [schema["propertyNames"]], "type": "string"}
            result["propertyNames"] = self._rewrite(rule, f"{place}/propertyNames", depth)
        if other is not False:
            rewritten = self._rewrite(other, f"{place}/additionalProperties", depth)
            result["additionalProperties"] = rewritten or True
        return result


def _keywords(schema: Schema) -> Schema:
    with suppress(msgspec.ValidationError, UnicodeError):  # all at once is far faster
        return dict(msgspec.convert(schema, _Keywords))
    return {k: checked(k, v, _KEYWORDS[k]) for k, v in schema.items() if k in _KEYWORDS}


def _is_decimal_text(part: Any) -> bool:
    return _get(part, "type") == "string" and str(_get(part, "pattern")).startswith("^(?!^[-+.]")


def _get(part: Any, key: str) -> Any:
    return part.get(key) if isinstance(part, dict) else None


def _values(schema: Schema) -> list[Any]:
    """The values of a schema's enum or const that have its type."""
    values = schema.get("enum", [schema.get("const")])
    present = {_PYTHON_TYPES.get(type(value), "").replace("integer", "number") for value in values}
    if others := [key for kind in present for key in _ABOUT.get(kind, ()) if key in schema]:
        raise Unenforceable(min(others), "it cannot be enforced beside enum or const")
    if any(isinstance(value, int) and abs(value) >= 2**63 for value in values):
        raise Unenforceable("enum", "its integers must fit in 64 bits")
    if "const" in schema:
        values = [v for v in values if (v, type(v)) == (schema["const"], type(schema["const"]))]
    if kinds := types_of(schema):
        kinds = kinds + ["integer"] * ("number" in kinds)
        values = [value for value in values if _PYTHON_TYPES.get(type(value)) in kinds]
    if not values:
        raise Unenforceable("enum", "none of its values has the type")
    return list(values)


def _hashable(value: Any) -> object:
    """A hashable form of a JSON value. Equal values give equal results."""
    if isinstance(value, dict):
        return frozenset(zip(value, map(_hashable, value.values()), strict=True))
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
