"""The values that a subschema's own keywords allow, without those that combine schemas."""

import math
import sys
from fractions import Fraction
from typing import Any

from llm_proto.number_range import NumberRange
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.derivatives import Derivatives
from llm_text.grammar.schema.operands import NUMBERS, TYPES
from llm_text.grammar.schema.values import (
    ANY_NUMBER,
    ANY_SHAPE,
    ArrayRule,
    ObjectRule,
    Shape,
    Values,
)

_ARRAY = {"prefixItems", "items", "minItems", "maxItems", "uniqueItems", "contains"}
_OBJECT = {"properties", "patternProperties", "additionalProperties", "propertyNames", "required"}
_OBJECT |= {"minProperties", "maxProperties"}
_INTEGER = NumberRange(step=Fraction(1), is_integer=True)
_LITERALS = {"null": "null", "true": "boolean", "false": "boolean"}


def own_values(rules: dict[str, Any], derivatives: Derivatives) -> Values:
    if "literal" in rules:
        return Values(frozenset([rules["literal"]]))
    types = rules.get("type", TYPES)
    return Values(
        frozenset(text for text, kind in _LITERALS.items() if kind in types),
        _numbers(rules, types) if "number" in types or "integer" in types else (),
        _strings(rules, derivatives) if "string" in types else tree.NOTHING,
        (_array(rules),) if "array" in types else (),
        (_object(rules),) if "object" in types else (),
    )


def beyond(bound: Fraction, direction: int) -> Fraction:
    """The nearest number past a bound that a parser tells from it: a double or a whole number.

    0.99999999999999999999 is below 1 only until it is read.
    """
    whole = Fraction(math.floor(bound * direction) + 1) * direction
    if abs(bound) >= sys.float_info.max:
        return whole
    double = Fraction(repr(math.nextafter(bound, direction * math.inf)))
    return min(whole, double, key=lambda number: abs(number - bound))


def _numbers(rules: dict[str, Any], types: frozenset[str]) -> tuple[NumberRange, ...]:
    kind = ANY_NUMBER if "number" in types else _INTEGER
    if NUMBERS.isdisjoint(rules):
        return (kind,)
    low, high = rules.get("exclusiveMinimum"), rules.get("exclusiveMaximum")
    inside = NumberRange(
        None if low is None else beyond(low, 1),
        None if high is None else beyond(high, -1),
        kind.step,
        is_integer=kind.is_integer,
    )
    closed = NumberRange(rules.get("minimum"), rules.get("maximum"), rules.get("multipleOf"))
    return () if (result := inside.meet(closed)) is None else (result,)


def _strings(rules: dict[str, Any], derivatives: Derivatives) -> tree.Regex:
    length = tree.length(rules.get("minLength", 0), rules.get("maxLength", math.inf))
    strings = tree.both(length, *(rules[key] for key in ("pattern", "format") if key in rules))
    return tree.NOTHING if derivatives.is_empty(strings) else strings


def _array(rules: dict[str, Any]) -> Shape:
    if _ARRAY.isdisjoint(rules):
        return ANY_SHAPE
    rule = ArrayRule(
        rules.get("prefixItems", ()),
        rules.get("items"),
        rules.get("minItems", 0),
        high := rules.get("maxItems", math.inf),
        "uniqueItems" in rules and high > 1,
        rules.get("contains"),
        rules.get("minContains", 1),
        rules.get("maxContains", math.inf),
    )
    return Shape((rule,))


def _object(rules: dict[str, Any]) -> Shape:
    if _OBJECT.isdisjoint(rules):
        return ANY_SHAPE
    rule = ObjectRule(
        dict(rules.get("properties", ())),
        rules.get("patternProperties", ()),
        rules.get("additionalProperties"),
        rules.get("propertyNames"),
        rules.get("required", ()),
        rules.get("minProperties", 0),
        rules.get("maxProperties", math.inf),
    )
    return Shape((rule,))
