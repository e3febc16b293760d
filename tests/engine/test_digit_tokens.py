"""The guard under a vocabulary that has a token for each three digits, as Llama 3's has."""

import itertools
import json
import random
from fractions import Fraction

import numpy as np
import pytest

from llm_engine.decoding.grammar.compiler import GrammarCompiler
from llm_engine.decoding.grammar.with_llguidance.cursor import JsonReader
from llm_proto.number_range import NumberRange
from tests.engine.grammars import Grammar
from tests.engine.test_schemas import INT, NUMBER, unique

DIGITS = [b"%0*d" % (width, n) for width in (2, 3) for n in range(10**width)]
TOKENS = [bytes([byte]) for byte in range(128)] + DIGITS + [b" 1", b" 12", b"-25", b"2500", b""]
COMPILER = GrammarCompiler(TOKENS)


def matcher_after(schema, text):
    matcher = COMPILER.compile(Grammar.of(schema).source).result().matcher([len(TOKENS) - 1])
    assert all(map(matcher.accept_token, text.encode()))
    return matcher


def allowed(matcher):
    masks = np.zeros((1, -(-len(TOKENS) // 32)), np.int32)
    matcher.fill_next_token_bitmask(masks, 0)
    ids = np.unpackbits(masks.view(np.uint8), bitorder="little").nonzero()[0]
    return {TOKENS[i] for i in ids}


def test_the_digits_that_may_follow_are_those_found_one_by_one():
    rng, sizes = random.Random(0), set()
    ends = [None, None, *map(Fraction, ["0", "-1234.5", "0.07", "17", "999", "123456"])]
    steps = [*map(Fraction, ["0.25", "0.003", "5", "7", "60", "1000003"])]
    for _ in range(150):
        step, others = (
            rng.choice([None, *steps]),
            tuple(rng.sample(steps, rng.choice([0, 0, 1, 2]))),
        )
        given = NumberRange(rng.choice(ends), rng.choice(ends), step, others)
        if (numbers := given.meet(NumberRange())) is None:
            continue
        for text in b"", b"-", b"0", b"0.", b"1", b"-12", b"12.", b"12.5", b"123":
            width = rng.choice([1, 1, 2])
            found = {n for n in range(10**width) if numbers.may_begin(b"%s%0*d" % (text, width, n))}
            assert numbers.next_digits(text, width) == found, (numbers, text, width)
            sizes.add(len(found))
    assert len(sizes) > 10


@pytest.mark.parametrize(
    ("items", "values"),
    [
        (INT | {"minimum": -30, "maximum": 130}, range(-30, 131)),
        (INT | {"minimum": 0, "maximum": 2600, "multipleOf": 25}, range(0, 2601, 25)),
        (
            INT | {"minimum": 0, "anyOf": [{"multipleOf": 7, "maximum": 300}, {"maximum": 20}]},
            {*range(0, 301, 7), *range(21)},
        ),
    ],
)
def test_a_token_is_allowed_if_it_begins_a_number_that_is_left(items, values):
    rng, texts = random.Random(0), sorted(map(str, values))
    used = rng.sample(texts, len(texts) * 3 // 4)
    left = [text.encode() for text in texts if text not in used]
    matcher = matcher_after(unique(items), f"[{','.join(used)},")
    for start in b"", b"1":
        assert all(map(matcher.accept_token, start))
        numerals = {token for token in TOKENS if token.lstrip(b" -").isdigit()}
        expected = {
            token
            for token in numerals
            if any(text.startswith((start + token).lstrip()) for text in left)
        }
        assert allowed(matcher) & numerals == expected


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"items": INT | {"multipleOf": 5}}, "[12"),
        (unique(INT), json.dumps(list(range(0, 900, 3)))[:-1] + ", "),
        (unique(NUMBER), "[0, 0.5, 0"),
    ],
    ids=["multiples", "hundreds of integers", "a second zero"],
)
def test_a_mask_does_not_follow_each_numeral_byte_by_byte(schema, text, monkeypatch):
    matcher, steps, step = matcher_after(schema, text), itertools.count(), JsonReader.step
    monkeypatch.setattr(JsonReader, "step", lambda *args: (next(steps), step(*args))[1])
    assert allowed(matcher)
    assert 0 < next(steps) < 500
