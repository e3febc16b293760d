"""The meaning of two schemas that both apply, as one schema."""

from typing import Any

Schema = dict[str, Any]

_LOWER = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_UPPER = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}


class Unenforceable(Exception):
    """The refusal of a schema's keyword, with its cause."""

    def __init__(self, keyword: str, cause: str = "it cannot be enforced while decoding") -> None:
        super().__init__(f"{keyword}: {cause}")


def types_of(schema: Schema) -> list[str]:
    kind = schema.get("type", [])
    return [kind] if isinstance(kind, str) else kind


def both(a: Schema, b: Schema, keyword: str) -> Schema:
    """Merge two schemas that have only keywords that assert something.

    `keyword` is what brought them together, and is named if they cannot be merged.
    """
    for one, other in ((a, b), (b, a)):
        # These mean "all that this same schema does not list", and would change their meaning.
        new_names = other.get("properties", {}).keys() - one.get("properties", {}).keys()
        closed = one.get("additionalProperties", True) is not True
        if closed and (new_names or "patternProperties" in other):
            raise Unenforceable(keyword, "it adds properties to an object that limits them")
        if "items" in one and "prefixItems" in other:
            raise Unenforceable(keyword, "it puts items and prefixItems in different schemas")
    return a | b | {key: _common(key, a, b, keyword) for key in a if key in b}


def _common(key: str, a: Schema, b: Schema, keyword: str) -> Any:
    first, second = a[key], b[key]
    if first == second and repr(first) == repr(second):  # true is not 1
        return first
    if key in _LOWER | _UPPER:
        return (max if key in _LOWER else min)(first, second)
    if key == "required":
        return list(dict.fromkeys([*first, *second]))
    if key == "items":
        return {"allOf": [first, second]}
    if key == "properties":
        return first | second | {n: {"allOf": [first[n], second[n]]} for n in first if n in second}
    if key == "type":
        ours, theirs = (types_of(s) + ["integer"] * ("number" in types_of(s)) for s in (a, b))
        if shared := [kind for kind in dict.fromkeys(ours) if kind in theirs]:
            return shared
    raise Unenforceable(keyword, f"its parts disagree on {key}")
