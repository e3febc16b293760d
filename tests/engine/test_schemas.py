"""What each keyword of JSON Schema lets a model write, on schemas as people have them."""

import calendar
import ipaddress
import itertools
import json
import random
import re
import subprocess
import sys

import pytest

from llm_proto import InvalidRequest
from llm_text.grammar import formats
from llm_text.grammar.schema.string_formats import FORMATS
from tests.engine.grammars import END, Grammar, allowed, tokenize

INT, NUMBER, TEXT = {"type": "integer"}, {"type": "number"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def unique(items, **more):
    return {"type": "array", "uniqueItems": True, "items": items, **more}


def matching(pattern, **more):
    return TEXT | {"pattern": pattern, **more}


def check(grammar, valid, invalid):
    for values, expected in (valid, True), (invalid, False):
        for value, is_ascii, whole in itertools.product(values, *[(True, False)] * 2):
            text = json.dumps(value, ensure_ascii=is_ascii)
            assert grammar.accepts(text, whole) == expected, text


CASES = [  # a schema, values that it allows, and values that it does not
    (TEXT | {"minLength": 1, "maxLength": 8}, ['say "hi"', "a\n\\", "😀" * 8], ["", "😀" * 9]),
    (matching("@"), ["@", "jo@x.org\n"], ["jo"]),
    (matching("[0-9]", minLength=8), ["abcdefg1"], ["1", "abcdefgh"]),
    (matching(r"^\p{Lu}\p{Ll}{2,6}$"), ["École", "Ωμέγα"], ["école", "AB"]),
    (matching(r"^[\uD83D\uDE00-\uD83D\uDE4F]\u{e9}\x41\cJ$"), ["😃éA\n"], ["🚀éA\n"]),
    (matching(r"(?i)^é[a-c](?-i:d)$"), ["ÉBd", "éad"], ["éaD"]),
    (matching(r"^[\w-.]+[^]a{,$"), ["a-.\na{,"], ["a"]),
    (matching(r"^\d$"), ["1"], ["1\n", "٣"]),
    (matching(r"^((?!foo).)*$"), ["fo o"], ["a food"]),
    (matching(r"^[a-z](?:[a-z]|-(?=[a-z])){0,38}$"), ["a-b", "a" * 39], ["a-", "a--b", "a" * 40]),
    (matching(r"^(?=.*[A-Z])(?=.*\d).{8,}$"), ["pass Word 1"], ["password1", "Pass1"]),
    (matching(ZOD_EMAIL, format="email"), ["o'neil+x@my-firm.co.uk"], ["a..b@c.de", "a@b-.de"]),
    (matching("^[0-9a-f-]+$", format="uuid"), ["0" * 8 + "-0000" * 3 + "-" + "f" * 12], ["00"]),
    (TEXT | {"format": "url"}, ["anything"], [1]),
    (NUMBER | {"minimum": 0}, [1e-9, 6.02e23, 5e-324, 0], [-1e-9]),
    (NUMBER | {"multipleOf": 0.01}, [0.07, 19.99, -3], [0.001]),
    (NUMBER | {"multipleOf": 0.25, "exclusiveMaximum": 1}, [0.75, -10.0], [1, 0.7]),
    (INT | {"multipleOf": 5, "minimum": 0}, [0, 10**30], [-5, 12]),
    ({"enum": [1, 2, -1, 10**22, 1e-7], "minimum": 0}, [1, 10**22, 1e-7], [-1, True]),
    (DRAFT_4 | NUMBER | {"minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
    (DRAFT_7 | {"items": [INT, TEXT], "additionalItems": False}, [[1, "a"], [1]], [[1, "a", 2]]),
    ({"items": INT, "additionalItems": False}, [[1, 2]], [["a"]]),
    (DRAFT_7 | {"definitions": {"n": INT}, "$ref": "#/definitions/n", "maximum": 1}, [2], ["a"]),
    ({"$defs": {"a/b c": INT}, "$ref": "#/$defs/a~1b%20c", "maximum": 1}, [1], [2]),
    ({"$defs": {"n": INT | {"$anchor": "n"}}, "items": {"$ref": "#n"}}, [[1]], [["a"]]),
    (DRAFT_4 | {"definitions": {"n": INT | {"id": "#n"}}, "items": {"$ref": "#n"}}, [[1]], [[""]]),
    (
        {"$id": "https://a.example/x/root", "items": {"$ref": "other"}}
        | {"$defs": {"n": TEXT, "o": {"$id": "other", "$ref": "#/$defs/n", "$defs": {"n": INT}}}},
        [[1]],
        [["a"]],
    ),
    ({"$dynamicAnchor": "t", "type": "array", "items": {"$dynamicRef": "#t"}}, [[[]]], [[[1]]]),
    ({"$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}}, [[[]]], [[1]]),
    ({"dependencies": {"a": ["b"], "c": {"maxProperties": 1}}}, [{"c": 1}], [{"a": 1}]),
    (
        record(a=INT) | {"minProperties": 3, "maxProperties": 3},
        [{"a": 1, "x": 1, "y": 1}],
        [{"a": 1}],
    ),
    ({"properties": {"a": INT, "b": INT}, "minProperties": 1}, [{"a": 1}, {"b": 1, "a": 2}], [{}]),
    (
        {"properties": {f"p{i}": INT for i in range(99)}},
        [{"p1": 1, "x": "", "p98": 2}],
        [{"p7": ""}],
    ),
    ({"properties": {"loop": record(a={"$ref": "#/properties/loop"})}}, [{}], [{"loop": {}}]),
    ({"properties": {"a": unique({"type": "boolean"}, minItems=3)}}, [{}], [{"a": [True, False]}]),
    (INT | {"minimum": 0, "maximum": 2**256 - 1}, [2**256 - 1], [2**256]),
    (NUMBER | {"maximum": 17976931348623157 * 10**292}, [1e308], ["a"]),
    (
        unique(
            {"prefixItems": [{"const": 0}, INT], "items": False, "minItems": 2, "type": "array"},
            minItems=3,
        ),
        [[[0, 1], [0, 2], [0, 3]]],
        [[[0, 1], [0, 2], [0, 1]]],
    ),
    (
        {"$defs": {"n": INT | {"$id": "n"}}, "x-example": {"$id": "n"}, "items": {"$ref": "n"}},
        [[1]],
        [["a"]],
    ),
    (matching("^(a{0,2000000000}){0,2000000000}$", minLength=2), ["aa"], ["a"]),
    (unique(TEXT), [["a", "ab", ""]], [["a", "b", "a"], ["é", "é"]]),
    (unique({}), [[1, True, "1", [1], {"a": 1}]], [[1, 1.0], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]]),
    (unique(unique(INT)), [[[1, 2], [2, 1]]], [[[1, 1]], [[1], [1]]]),
    ({"anyOf": [unique(INT), {"items": {"maximum": 0}}]}, [[1, 2], [0, 0]], [[1, 1], [0, 0, 1]]),
    ({"items": {"oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]}}, [[3, 10]], [[15], [7]]),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: json.dumps(case[0])[:60])
def test_keywords(case):
    check(Grammar.of(case[0]), *case[1:])


URIS = ["https://a.com/x%20y", "https://a.com/p#top", "http://localhost:8000", "urn:isbn:1"]
URIS += ["http://u:p@[::1]/" + "a/" * 99 + "?q=1&r", "mailto:a@b.c", "file:///x"]
FORMAT_CASES = {
    "uri": (URIS, ["/a", "http://a b", "http://a/%2", "http://é.com"]),
    "uri-reference": ([*URIS, "/a", "", "../a?b#c", "//host"], ["a b", ":a", "#a#"]),
    "iri": (["http://é.com/ü"], ["é"]),
    "iri-reference": (["é/ü"], ["\\"]),
    "uri-template": (["/a/{b}{?c,d*}{e:3}"], ["/a/{b", "{}"]),
    "email": (["jo@my-big-firm.com", '"a b"@c.d', "a@[127.0.0.1]"], ["a", "a.@b.c", "é@b.c"]),
    "idn-email": (["é@ü.de"], ["é"]),
    "hostname": (["localhost", "a" * 63 + ".xn--p1ai"], ["-a", "a_b", "a" * 64, "a." * 127 + "a"]),
    "ipv4": (["0.0.0.0", "192.168.0.255"], ["1.2.3", "1.2.3.256", "01.2.3.4"]),
    "ipv6": (["::1", "::", "FE80::a:1", "::ffff:1.2.3.4"], ["1::2::3", "12345::", "1:2"]),
    "duration": (["P1Y2M", "PT36H", "P4DT12H30M5S", "P2W"], ["P", "PT", "P1S", "P1Y2W"]),
    "time": (["08:30:06Z", "23:59:60z", "08:30:06.283185123+01:00"], ["08:30:06", "24:00:00Z"]),
    "date-time": (["0963-06-19t08:30:06-08:00"], ["1963-06-19 08:30:06Z", "1963-06-19T08:30:06"]),
    "json-pointer": (["", "/a~0/~1//é"], ["a", "/~2"]),
    "relative-json-pointer": (["0#", "12/a"], ["/a", "01"]),
    "regex": ([r"^(?:[a-z0-9_.-]+|\d{2,10})*?\.(x|(y))$"], ["(", "[z-a]", "*", "a{2,1}", "\\"]),
    "uuid4": (["2EB8AA08-AA98-41ea-B4AA-73B441D16380"], ["2eb8aa08-aa98-11ea-b4aa-73b441d16380"]),
    "base64": (["", "YQ=="], ["YQ="]),
}


@pytest.mark.parametrize("name", FORMAT_CASES)
def test_formats(name):
    check(Grammar.of(TEXT | {"format": name}), *FORMAT_CASES[name])


@pytest.mark.parametrize(
    ("name", "parse"), [("ipv6", ipaddress.IPv6Address), ("ipv4", ipaddress.IPv4Address)]
)
def test_python_reads_any_address_that_is_written(name, parse):
    grammar, rng = Grammar.of(TEXT | {"format": name}), random.Random(0)
    assert len({parse(json.loads(grammar.wander(rng))) for _ in range(100)}) > 50


def test_a_date_is_in_the_calendar():
    for year, month, day in itertools.product([1900, 2000, 2023, 2024], range(14), range(33)):
        exists = 0 < month < 13 and 0 < day <= calendar.monthrange(year, month)[1]
        assert bool(re.fullmatch(FORMATS["date"], f"{year}-{month:02}-{day:02}")) == exists


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"id": INT}}, [{"id": 1}], [{"id": 1, "b": 1}]),
        ({"properties": {"id": INT}, "additionalProperties": TEXT}, [{"b": ""}], [{"b": 1}]),
        ({"properties": {}}, [{"b": 1}], []),
        ({"properties": {"a": INT}, "patternProperties": {"^x": INT}}, [{"xy": 1}], [{"b": 1}]),
        ({"allOf": [record(a=INT), record(b=INT)]}, [{"a": 1, "b": 1}], [{"a": 1, "b": 1, "c": 1}]),
        ({"oneOf": [record(a=INT), record(b=INT)]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": ""}]),
        (
            record(a=INT) | {"if": record(a={"const": 1}), "then": record(b=INT)},
            [{"a": 1, "b": 2}, {"a": 2}],
            [{"a": 1}, {"a": 2, "c": 1}],
        ),
        (record(a=INT) | {"minProperties": 2}, [{"a": 1, "b": 1}], [{"a": 1}]),
    ],
)
def test_by_default_an_object_that_names_properties_gets_no_others(schema, valid, invalid):
    check(Grammar.of(schema, allows_extra_keys=False), valid, invalid)


def test_required_properties_keep_their_order_and_a_skipped_one_may_come_later():
    schema = {"properties": dict.fromkeys("abcd", INT), "required": ["d", "b"]}
    valid, invalid = (
        [dict.fromkeys(keys, 1) for keys in orders] for orders in (["abcd", "bdca"], ["db", "cbd"])
    )
    check(Grammar.of(schema), valid, invalid)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"properties": {"a": INT}}, r'{"\u0061": "x"}'),
        ({"properties": {"é": INT}}, r'{"\u00E9": "x"}'),
        ({"properties": {"a": INT}}, '{"a": 1, "a": 1}'),
        ({"minProperties": 2}, r'{"é": 1, "\u00e9": 2}'),
        (unique(TEXT), r'["😀/", "\ud83d\ude00\/"]'),
        (unique(NUMBER), "[100, 1e2]"),
        (unique(NUMBER), "[1, 0.99999999999999999]"),
        (unique(NUMBER), "[0, -0.0]"),
        (NUMBER | {"exclusiveMaximum": 1}, "0.99999999999999999"),
        (NUMBER | {"exclusiveMinimum": 0}, "1e-400"),
        (NUMBER, "1e400"),
        (TEXT, r'"\ud800"'),
        ({}, "[" + " " * 13 + "]"),
    ],
)
def test_no_spelling_gets_an_invalid_value_through(schema, text):
    grammar = Grammar.of(schema)
    assert not grammar.accepts(text)
    assert not grammar.accepts(text, whole_pieces=False)


@pytest.mark.parametrize(
    ("schema", "text", "following"),
    [
        (unique({"enum": ["ab", "ac", "b", 1]}), '["ab", "ac", "', "b"),
        (unique({"enum": ["ab", "ac", "b"]}), '["ab", "b", "a', "c"),
        (unique({"type": "boolean"}), "[true, false", "]"),
        (unique(INT | {"minimum": 1, "maximum": 11}), "[1, 10, 1", "1"),
        (unique(record(a={"type": "boolean"}) | {"maxProperties": 1}), '[{"a": true}, {"a":', "f"),
        (unique(matching("^[ab]{2}$")), '["aa", "ab", "', "b"),
        (INT | {"multipleOf": 7, "minimum": 10, "maximum": 30}, "", "12"),
        (INT | {"multipleOf": 7, "minimum": 10, "maximum": 30}, "2", "18"),
        ({"properties": {"a": INT, "b": False}, "additionalProperties": False}, '{"a": 0', "}"),
        ({"contains": {"const": 5}, "maxItems": 2}, "[0,", "5"),
        (matching(r"^(?=.*\d)\w{3}$"), '"ab', "0123456789"),
    ],
)
def test_what_leads_only_to_an_invalid_value_is_masked(schema, text, following):
    assert Grammar.of(schema).next_bytes(text) == following


def test_the_guards_masks_follow_from_the_output_alone():
    schema = unique({"anyOf": [INT | {"multipleOf": 3, "maximum": 40}, unique({"enum": ["a", 1]})]})
    grammar, rng = Grammar.of(schema), random.Random(0)
    tokens = tokenize('[3, 30, ["a", 1], [1,"a"], -12, 33, ["a"]]')
    drafting = grammar.matcher()
    for count, token in enumerate([*tokens, END]):
        drafted = 0
        while drafted < 4 and (draft := rng.choice(allowed(drafting).tolist())) != END:
            drafted += drafting.accept_token(draft)
        if drafted:
            drafting.rollback(drafted)
        handed_over = grammar.matcher()
        assert all(map(handed_over.accept_token, tokens[:count]))
        assert allowed(drafting).tolist() == allowed(handed_over).tolist()
        assert drafting.accept_token(token)
    assert grammar.is_guarded


CHOICES = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]


@pytest.mark.parametrize(
    ("part", "cause", "unenforced"),
    [
        (matching(r"(a)\1"), "a, pattern: a backreference", "/pattern"),
        (matching("("), "a, pattern: a group is not closed", "/pattern"),
        (matching("a++"), "possessive", "/pattern"),
        (matching("(" * 30000 + ")" * 30000), "pattern: it is over", "/pattern"),
        (TEXT | {"format": "idn-hostname"}, "a, format", "/format"),
        ({"$ref": "https://example.com/schema"}, r"a, \$ref: 'https", "/$ref"),
        ({"type": "str"}, "a, type: 'str' is not", "/type"),
        ({"required": True}, "a, required: it must be an array", "/required"),
        ({"maximum": float("inf")}, "a, maximum: it must be a finite", "/maximum"),
        ({"enum": list(range(100_000))}, "a, enum: it has over", "/enum"),
        (matching("(" * 40 + "a" + "{2000000000})" * 40), "a, pattern: a repeat's", "/pattern"),
        (matching("a?" * 600), "a, pattern: it needs too large", "/pattern"),
        (matching("(?i)" + r"\W" * 4000), "a, pattern: it needs too large", "/pattern"),
        (matching(r"\P{L}" * 1600), "a, pattern: it needs too large", "/pattern"),
        ({"enum": ["b", "\ud800"]}, "a, enum: it has half", "/enum"),
        ({"properties": {"\ud800": INT}}, "a, properties: it has half", "/properties"),
        ({"properties": {"x/y": 1}}, "a/properties/x~1y, type", "/properties/x~1y/type"),
        ("string", "a, type: a schema must be an object", "/type"),
        ({"not": {"uniqueItems": True}}, "a, uniqueItems", "/not"),
        ({"not": matching(r"(a)\1")}, "a/not, pattern", "/not"),
        ({"oneOf": [TEXT, matching(r"(a)\1")]}, "a/oneOf/1, pattern", "/oneOf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_left_is_refused_by_its_place_or_named_if_not_strict(part, cause, unenforced):
    schema = record(a=part, b=INT)
    with pytest.raises(InvalidRequest, match=cause):
        Grammar.of(schema)
    loose = Grammar.of(schema, strict=False, name="my tool")
    assert f"my%20tool#/properties/a{unenforced}" in loose.unenforced
    check(loose, [{"a": "b", "b": 1}], [{"a": "b", "b": "1"}])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "circular"),
        (record(a=False), "no value satisfies it"),
        (record(a={"$ref": "#"}), "no value satisfies it"),
        (TEXT | {"format": "date", "maxLength": 5}, "no value satisfies it"),
        ({"allOf": CHOICES}, "size: its grammar takes over"),
    ],
)
def test_a_schema_with_no_grammar_at_all_allows_any_json_if_not_strict(schema, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Grammar.of(schema)
    loose = Grammar.of(schema, strict=False)
    assert loose.unenforced == ("#",)
    assert (loose.accepts('{"x": [1]}'), loose.accepts("{x}")) == (True, False)


@pytest.mark.parametrize(
    "lost",
    [
        {"$ref": "https://example.com/base"},
        {"allOf": [{"$ref": "https://example.com/base"}]},
        {"if": record(a=matching(r"(a)\1")), "then": record(b=INT)},
    ],
)
def test_what_is_left_out_may_name_properties_and_so_opens_its_object(lost):
    grammar = Grammar.of(record(a=TEXT) | lost, strict=False, allows_extra_keys=False)
    check(grammar, [{"a": "aa", "b": 1}], [{"a": 1}])


def many(part):
    return {"properties": {f"p{i}": part(i) for i in range(2000)}}


@pytest.mark.parametrize(
    "schema",
    [
        many(lambda i: {"anyOf": [{"$ref": "#/$defs/e"}, {"const": str(i)}]})
        | {"$defs": {"e": {"const": "a" * 50_000}}},
        many(lambda i: {"maximum": float(f"{i + 1}e300")}),
        many(lambda i: {"$id": f"x{i}"}) | {"$id": "http://a/" + "b" * 200_000},
        many(lambda i: matching(rf"[\p{{L}}{chr(0xE000 + 2 * i)}]")),
    ],
    ids=["a shared enum", "large bounds", "a long base", "large classes"],
)
def test_work_that_grows_faster_than_the_schema_is_counted(schema):
    with pytest.raises(InvalidRequest, match="size: its grammar takes over"):
        Grammar.of(schema)


def test_tools_that_share_a_pattern_pay_for_it_once():
    tools = [formats.json_value(matching(r"^\p{L}+$", minLength=i), "tools") for i in range(99)]
    assert Grammar.of_format(formats.either(*tools)).accepts('"é"')


def test_a_password_pattern_needs_no_long_search_for_a_mask():
    pattern = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*\W)(?!.*\s).{8,128}$"
    check(Grammar.of(matching(pattern)), ["Hello-World9"], ["Hello World9", "hello-world9"])


def test_a_schema_whose_grammar_is_too_long_is_not_refused_if_not_strict():
    assert Grammar.of({"const": "é" * 400_000}, strict=False).unenforced == ("#",)


def test_every_process_writes_the_same_grammar():
    code = (
        "from tests.engine.test_schemas import *; print([Grammar.of(c[0]).source for c in CASES])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == f"{[Grammar.of(case[0]).source for case in CASES]}\n"
