"""The keywords that assert, and checks of the values that a schema gives them."""

import math
import re
import sys
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from llm_text.grammar.budget import Unenforceable

MAX_DIGITS = 78  # of a whole number, without the zeros at its end. 2**256 has so many.
TYPES = frozenset(["object", "array", "string", "integer", "number", "boolean", "null"])
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
COUNTS = {
    end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")
}
KEYWORDS = {"type", "enum", "const", "pattern", "format", *NUMBERS, *COUNTS, *REFERENCES}
KEYWORDS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
KEYWORDS |= {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
KEYWORDS |= {"uniqueItems", "properties", "patternProperties", "additionalProperties", "required"}
KEYWORDS |= {"propertyNames", "unevaluatedProperties", "dependencies", "dependentRequired"}
KEYWORDS |= {"dependentSchemas"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def expect(keyword: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        name = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}[kind]
        raise Unenforceable(keyword, f"it must be {name}, and not {shown(value)}")
    return value


def names_of(keyword: str, value: Any) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in expect(keyword, value, list)):
        raise Unenforceable(keyword, "it must list only strings")
    check_texts(keyword, value)
    return tuple(dict.fromkeys(value))


def check_texts(keyword: str, texts: Iterable[str]) -> None:
    if _SURROGATE.search("".join(texts)):
        raise Unenforceable(keyword, "it has half of a surrogate pair, which is no character")


def number_of(keyword: str, value: Any) -> Fraction:
    if isinstance(value, int) and not isinstance(value, bool):
        if abs(value) > sys.float_info.max or len(str(abs(value)).rstrip("0")) > MAX_DIGITS:
            raise Unenforceable(keyword, f"a whole number has over {MAX_DIGITS} digits")
        return Fraction(value)
    if isinstance(value, float) and math.isfinite(value):
        return Fraction(repr(value))
    raise Unenforceable(keyword, f"it must be a finite number, and not {shown(value)}")


def shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    return repr(value)[:40]
