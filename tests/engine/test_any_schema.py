"""Random schemas and patterns, against `jsonschema` and `re`, in both directions.

Every finished output is valid, no output reaches a dead end, and every valid value can be written.
"""

import itertools
import json
import random
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from fractions import Fraction

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_proto import InvalidRequest
from llm_text.grammar.budget import Budget, Unenforceable
from llm_text.grammar.schema.language import JsonLanguage
from llm_text.grammar.schema.reader import Reader, Refusal
from llm_text.grammar.schema.solver import Solver
from tests.effort import EFFORT, seeded
from tests.engine.grammars import Grammar

SCALARS = [None, True, False, -3, -1, 0, 1, 2, 3, 6, 12, 0.5, 1.5, "", "a", "b", "ab", "aé", '"\n']
FEW = [None, 1, 1.5, "a", [], {}, {"a": 1}, [1]]
INSTANCES = [
    *SCALARS,
    [],
    {},
    *([x] for x in FEW),
    *({k: x} for k in ("a", "b", "c", "ab") for x in FEW),
]
INSTANCES += [pair for x in FEW[:5] for y in FEW[:5] for pair in ([x, y], {"a": x, "b": y})]
INSTANCES += [
    [1, 2, 1],
    [1, 2, 3],
    ["a", "b", "ab"],
    [{"a": 1}] * 2,
    [{"a": 1}, {"a": 2}],
    [[1]] * 2,
]
INSTANCES += [{"a": 1, "c": "a"}, {"b": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}, {"a": [1, 1]}]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]


def counts(noun):
    return {end + noun: [0, 1, 2] for end in ("min", "max")}


PLAIN = {
    "object": {"required": [["a"], ["b"], ["a", "c"]], **counts("Properties")}
    | {"dependentRequired": [{"a": ["b"]}, {"b": ["a", "c"]}]},
    "array": {"uniqueItems": [True], **counts("Items"), **counts("Contains")},
    "string": {"pattern": ["^a", "b", "^(?!ab)", "^[ab]*(?!.|\\s)"], **counts("Length")},
    "number": {"multipleOf": [1, 2, 3, 0.5, 0.1]}
    | {f"{end}imum": [-1, 0, 1, 1.5, 6] for end in ("min", "max", "exclusiveMin", "exclusiveMax")},
}
ANY_TYPE = {
    "const": FEW,
    "enum": [[1, "a"], [True, 2], ["a", "b"], [1.5, {"a": 1}, []]],
    "$ref": ["#/$defs/a"],
}
NESTED = {
    "object": ["properties"] * 3
    + ["patternProperties", "additionalProperties", "propertyNames", "unevaluatedProperties"]
    + ["dependentSchemas"],
    "array": ["items", "items", "prefixItems", "contains", "unevaluatedItems"],
}
LOGIC = ["allOf", "anyOf", "oneOf", "oneOf", "not", "if"]


def draw_schema(rng, depth, kind=None, is_member=False):
    """Its keywords are mostly about one type, so that they meet."""
    if depth < 2 and rng.random() < 0.08:
        return rng.random() < 0.6
    if is_member and rng.random() < 0.05:
        return {"$ref": "#"}
    kind = kind or rng.choice(TYPES[:2] * depth + TYPES)
    own = PLAIN.get(kind.replace("integer", "number"), {})
    schema = {
        key: rng.choice(own[key]) for key in rng.sample(list(own), min(len(own), rng.randrange(3)))
    }
    if rng.random() < 0.15:
        key = rng.choice(list(ANY_TYPE))
        schema[key] = rng.choice(ANY_TYPE[key])
    if rng.random() < 0.6:
        schema["type"] = (
            kind if rng.random() < 0.9 else [kind, "null" if kind != "null" else "array"]
        )
    for key in rng.sample(NESTED[kind], rng.randint(0, 2)) if depth and kind in NESTED else ():
        inner = {"propertyNames": "string", "dependentSchemas": kind}.get(key)
        parts = [draw_schema(rng, depth - 1, inner, not inner) for _ in range(rng.randint(1, 2))]
        if key in ("properties", "patternProperties", "dependentSchemas"):
            schema[key] = dict(zip(rng.sample("ab", 2), parts, strict=False))
        else:
            schema[key] = parts if key == "prefixItems" else parts[0]
    for key in rng.sample(LOGIC, rng.randint(0, min(depth, 2))):
        parts = [draw_schema(rng, depth - rng.choice([1, 1, depth]), kind) for _ in range(3)]
        if key == "if":
            schema |= dict(zip(["if", "then", "else"], parts[: rng.randint(2, 3)], strict=False))
        else:
            schema[key] = parts[0] if key == "not" else parts[: rng.randint(2, 3)]
    return schema


def _multiple_of(validator, step, instance, schema):
    """`jsonschema` divides doubles, and so finds that 0.3 is no multiple of 0.1."""
    if validator.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step)):
        yield jsonschema.ValidationError("it is no multiple")


Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of}
)


def spellings(value):
    """With its keys in each order."""
    if isinstance(value, dict):
        return [json.dumps(dict(pairs)) for pairs in itertools.permutations(value.items())]
    return [json.dumps(value)]


def drawn(seed):
    rng = random.Random(seed)
    schema = draw_schema(rng, rng.choice([2, 2, 3]))
    shared = draw_schema(rng, 1)
    return rng, schema | {
        "$defs": {"a": json.loads(json.dumps(shared).replace("$ref", "$comment"))}
    }


def grammar_or_refusal(schema):
    try:
        return Grammar.of(schema)
    except InvalidRequest as error:
        return str(error)


def check_outputs(grammar, validator, rng, seen):
    for text in filter(None, (grammar.wander(rng) for _ in range(4))):
        if not re.search(r"[\d.]{16}", text):  # a double cannot tell what so many digits say
            assert validator.is_valid(json.loads(text)), text
            seen["outputs"] += 1


def check_schema(seed, seen):
    rng, schema = drawn(seed)
    validator = Validator(schema)
    if isinstance(grammar := grammar_or_refusal(schema), str):
        if "no value satisfies" in grammar:
            assert not any(map(validator.is_valid, INSTANCES))
            seen["empty"] += 1
        else:
            assert "uniqueItems" in grammar
            seen["refused"] += 1
            loose = Grammar.of(schema, strict=False)
            assert loose.unenforced
            for value in filter(validator.is_valid, INSTANCES):
                assert any(map(loose.accepts, spellings(value))), value
        return
    seen["guarded"] += grammar.is_guarded
    for value in INSTANCES:
        is_valid = validator.is_valid(value)
        assert any(map(grammar.accepts, spellings(value))) == is_valid, value
        seen[type(value), is_valid] += 1
    check_outputs(grammar, validator, rng, seen)
    check_outputs(Grammar.of(schema, allows_extra_keys=False), validator, rng, seen)


@pytest.mark.parametrize("part", range(2))
def test_schemas(part):
    seen, count = Counter(), 150 * EFFORT
    for seed in range(part * count, (part + 1) * count):
        try:
            check_schema(seed, seen)
        except AssertionError as error:
            error.add_note(json.dumps(drawn(seed)[1]))
            raise
    assert min(seen[kind, ok] for kind in (dict, list, str, int) for ok in (True, False)) > count
    assert seen["outputs"] > 3 * count
    assert seen["guarded"] > count / 15 > seen["refused"]


ATOMS = [
    "a",
    "b",
    "[ab]",
    "[^b]",
    r"\w",
    ".",
    '"',
    "é",
    r"\s",
    "^",
    r"\Z",
    r"\b",
    "(?<=a)",
    "(?<!b)",
]
WORDS = ["".join(word) for n in range(4) for word in itertools.product('ab"é\n', repeat=n)]


def draw_pattern(rng, depth):
    parts = []
    for _ in range(rng.randint(1, 3)):
        atom = rng.choice(ATOMS)
        if depth and rng.random() < 0.4:
            branches = "|".join(draw_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2)))
            atom = f"({rng.choice(['', '', '?:', '?=', '?!'])}{branches})"
        may_repeat = atom not in ATOMS[9:] and atom[:3] not in ("(?=", "(?!")
        parts.append(atom + (rng.choice(["", "", "?", "+", "*", "{2}", "{0,2}"]) * may_repeat))
    return "".join(parts)


def test_patterns():
    seen = Counter()
    for seed in range(120 * EFFORT):
        rng = random.Random(seed)
        pattern, low, high = draw_pattern(rng, 2), rng.randrange(3), rng.choice([2, 3, 50])
        search = re.compile(pattern.replace(".", "[^\n\r\u2028\u2029]"), re.ASCII).search
        matches = {word for word in WORDS if search(word) and low <= len(word) <= high}
        schema = {"type": "string", "pattern": pattern, "minLength": low, "maxLength": high}
        if isinstance(grammar := grammar_or_refusal(schema), str):
            seen[grammar.rpartition(": ")[2]] += 1
            assert not matches or "no value" not in grammar, pattern
            continue
        for i, word in enumerate(WORDS):
            is_accepted = grammar.accepts(json.dumps(word, ensure_ascii=i % 2))
            assert is_accepted == (word in matches), (pattern, low, high, word)
            seen[is_accepted] += 1
        if text := grammar.wander(rng):
            word = json.loads(text)
            assert low <= len(word) <= high, (pattern, text)
            assert search(word) or re.search(r"(?![ \t-\r])\s|\ufeff", word), (pattern, text)
    assert min(seen[True], seen[False]) > 2000
    assert seen.total() - seen[True] - seen[False] - seen["no value satisfies it."] < 3 * EFFORT


def steps_of_drawn_schemas():
    steps = []
    for seed in range(50):
        pattern = {"pattern": draw_pattern(random.Random(seed), 2), "minLength": 2}
        for schema in drawn(seed)[1], pattern:
            solver = Solver(Budget())
            with suppress(Refusal, Unenforceable):
                JsonLanguage(Reader(schema, solver.budget, None).read(), solver, True)
            steps.append(solver.budget.spent)
    return steps


def test_every_process_counts_the_same_steps():
    """Or a schema near the limit would be refused by one gateway, and not by another."""
    code = "from tests.engine.test_any_schema import *; print(steps_of_drawn_schemas())"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert json.loads(printed) == steps_of_drawn_schemas()


BOUNDS = [
    0,
    1,
    -1,
    0.5,
    1e-9,
    0.001,
    99.95,
    100,
    -273.15,
    1e15,
    2**53,
    2**63,
    6.02e23,
    1e308,
    -1e-300,
]


def test_numbers():
    seen = Counter()
    for seed in range(100 * EFFORT):
        rng = random.Random(seed)
        low, high = sorted(rng.sample(BOUNDS, 2))
        schema = {"type": rng.choice(["number", "number", "integer"])}
        schema |= {rng.choice(["minimum", "exclusiveMinimum", "$comment"]): low}
        schema |= {rng.choice(["maximum", "exclusiveMaximum", "title"]): high}
        if rng.random() < 0.4:
            schema["multipleOf"] = rng.choice([0.01, 0.25, 3, 5, 60, 1024, 1000003, 0.07])
        near = [x + d for x in BOUNDS[:12] for d in (-1, 0, 1) if x == int(x)]
        values = [*map(int, near), 0.07, 0.75, 99.96, 120, 2000006, -273.14]
        if schema["type"] == "number" and "multipleOf" not in schema:
            values += [
                x * f for x in BOUNDS for f in (0.1, 1 - 2**-53, 1.0, 1 + 2**-52) if x != 2**63
            ]
        validator = Validator(schema)
        if isinstance(grammar := grammar_or_refusal(schema), str):
            assert not any(map(validator.is_valid, values)), schema
            continue
        for value in values:
            is_valid = validator.is_valid(value)
            assert grammar.accepts(json.dumps(value)) == is_valid, (schema, value)
            seen[is_valid] += 1
        for text in filter(None, (grammar.wander(rng, 8) for _ in range(5))):
            bounds = {key: value for key, value in schema.items() if key != "multipleOf"}
            if "multipleOf" in schema:
                assert not Fraction(text) % Fraction(str(schema["multipleOf"])), (schema, text)
            assert Validator(bounds).is_valid(json.loads(text)), (schema, text)
    assert min(seen.values()) > 1000


KEYWORDS = [*ANY_TYPE, *LOGIC, "type", "format", "$id", "$schema", "dependencies", "$dynamicRef"]
KEYWORDS += [key for group in (*PLAIN.values(), *NESTED.values()) for key in group]


@seeded(300)
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats()
        | st.sampled_from([*TYPES, "#", "#/not", "(", "date", "\ud800", "http://["]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3)
        ),
        max_leaves=8,
    )
)
def test_any_json_is_refused_or_enforced_if_strict_and_never_refused_if_not(schema):
    loose = Grammar.of(schema, strict=False)
    if isinstance(strict := grammar_or_refusal(schema), str):
        assert "in the schema at #" in strict
        assert loose.unenforced
    else:
        assert (loose.source, loose.unenforced) == (strict.source, ())
