"""A schema or a pattern is refused, or rewritten into one that allows nothing more."""

import calendar
import itertools
import json
import re
import warnings
from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from llm_proto import InvalidRequest
from llm_text.grammar import formats
from tests.effort import seeded


def rewritten(schema):
    """With patterns in Python's syntax; None if it is refused."""
    try:
        source = formats.source(formats.json_value(schema, "schema"))
    except InvalidRequest:
        return None
    source = re.sub(r"\\\\u\{(\w+)\}", lambda point: f"\\\\U{point[1]:0>8}", source)
    return json.loads(source)["format"]["json_schema"]


PIECES = [*'ab1 "é^$.|()?*+[]-\\', "[^a]", "[a-é]", "(?:", "(a|b)", "{2}", "{,2}", "{1,}", "{0}"]
PIECES += [rf"\{letter}" for letter in "dDwWsSbAZn1"] + [r"[^\s\S]", r"[^\W1]", r"\ud800"]
PIECES += ["(?i)", "(?s)", "(?x)", "(?a)", "(?u)", "(?m)", "(?<n>", "(?=", "(?>", "{9999999999}"]
WORDS = ["".join(word) for n in range(4) for word in itertools.product('ab1 "é\n', repeat=n)]


def test_patterns():
    outcomes = Counter()

    @seeded(400)
    @given(
        st.lists(st.sampled_from(PIECES), max_size=6).map("".join),
        st.fixed_dictionaries(
            {}, optional=dict.fromkeys(["minLength", "maxLength"], st.integers(0, 3))
        ),
    )
    @example("(?a)(?u)a", {})
    def check(pattern, lengths):
        rules = rewritten({"type": "string", "pattern": pattern, **lengths})
        outcomes[rules is None] += 1
        for word in filter(re.compile(rules["pattern"]).fullmatch, WORDS) if rules else ():
            assert re.search(pattern.replace("(?<n>", "(?:"), word), word
            assert lengths.get("minLength", 0) <= len(word) <= lengths.get("maxLength", 3)
            assert json.dumps(word, ensure_ascii=False) == f'"{word}"'

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        check()
    assert min(outcomes[True], outcomes[False]) > outcomes.total() / 10


SCALARS = [None, True, False, -1, 0, 1, 2, 1.5, "", "a", "b", "ab"]
FEW = [None, 1, 1.5, "a", [], {}, {"a": 1}]
INSTANCES = [*SCALARS, [], {}, *([x] for x in FEW), *({k: x} for k in "abc" for x in FEW)]
INSTANCES += [pair for x in FEW[:4] for y in FEW[:4] for pair in ([x, y], {"a": x, "b": y})]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
PLAIN = {
    "type": [*TYPES, *TYPES[:2], ["integer", "string"], ["object", "null"]],
    "const": FEW,
    "enum": [[1, "a"], [True, 2], [None], [1.0, {"a": 1}, []]],
    "$ref": ["#/$defs/a", "#/$defs/a", "#/properties/a", "#/anyOf/0"],
    "required": [["a"], ["b"], ["a", "c"]],
    "pattern": ["^a", "b$", "a*"],
    "multipleOf": [1, 2, 0.5],
    "uniqueItems": [True],
    **{f"{end}imum": [0, 1, 1.5] for end in ("min", "max", "exclusiveMin", "exclusiveMax")},
    **{
        end + noun: [0, 1, 2]
        for end in ("min", "max")
        for noun in ("Length", "Items", "Properties")
    },
}
NESTED = ["items", "additionalProperties", "propertyNames", "properties", "patternProperties"]
NESTED += ["properties", "prefixItems", "allOf", "anyOf", "oneOf"]


def draw_schema(rng, depth):
    if depth < 2 and rng.random() < 0.1:
        return rng.random() < 0.5
    schema = {key: rng.choice(PLAIN[key]) for key in rng.sample(list(PLAIN), rng.randrange(3))}
    if rng.random() < 0.5:
        schema["type"] = rng.choice(PLAIN["type"])
    for key in rng.sample(NESTED, rng.randint(0, depth)):
        parts = [draw_schema(rng, depth - 1) for _ in range(rng.randint(1, 2))]
        if key in ("properties", "patternProperties"):
            schema[key] = dict(zip(rng.sample("ab", 2), parts, strict=False))
        else:
            schema[key] = parts if key.endswith(("Of", "Items")) else parts[0]
    return schema


@pytest.mark.parametrize("others", [True, {"type": "null"}])
def test_a_forbidden_property_cannot_come_as_an_additional_one(others):
    rules = rewritten({"properties": {"a": False}, "additionalProperties": others})
    assert list(filter(Draft202012Validator(rules).is_valid, [{}, {"a": None}])) == [{}]


def test_schemas():
    allowed = Counter()

    @seeded(300)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        schema = draw_schema(rng, 2) | {"$defs": {"a": draw_schema(rng, 1)}}
        if (rules := rewritten(schema)) is not None:
            for value in filter(Draft202012Validator(rules).is_valid, INSTANCES):
                assert Draft202012Validator(schema).is_valid(value), (schema, value)
                allowed[type(value)] += 1

    check()
    assert min(allowed[kind] for kind in (dict, list, str, int)) > 100


@seeded(200)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*TYPES, "#"]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from([*PLAIN, *NESTED, "format"]), inner, max_size=3)
        ),
        max_leaves=8,
    )
)
def test_any_json_gives_a_grammar_or_a_refusal(schema):
    if (rules := rewritten(schema)) is not None:
        Draft202012Validator.check_schema(rules)


def test_references_cannot_multiply_a_schema_without_bound():
    schema = {"$defs": {"a": {"const": "a" * 10**5}}}
    with pytest.raises(InvalidRequest, match="anyOf/10, size"):
        formats.json_value(schema | {"anyOf": [{"$ref": "#/$defs/a", "type": "string"}] * 99}, "s")


def test_a_date_is_in_the_calendar():
    allows = re.compile(rewritten({"format": "date"})["pattern"]).fullmatch
    for year, month, day in itertools.product([1900, 2000, 2023, 2024], range(14), range(33)):
        exists = 0 < month < 13 and 0 < day <= calendar.monthrange(year, month)[1]
        assert bool(allows(f"{year}-{month:02}-{day:02}")) == exists
