"""Python's private parser of regular expressions still gives what `parse_regex` expects.

This file needs only pytest, so `--noconftest` runs it on any Python.
"""

import pytest

from llm_text.grammar.combine import Unenforceable
from llm_text.grammar.regex_tree import (
    Alternation,
    Anchor,
    Category,
    Char,
    CharClass,
    Group,
    Repeat,
    Unsupported,
    parse_regex,
)

A, B, C = map(Char, b"abc")
CATEGORIES = [Category(name, no) for name in ("digit", "space", "word") for no in (False, True)]
ENDLESS = 2**32 - 1


@pytest.mark.parametrize(
    ("source", "nodes", "width"),
    [
        (r"a\u00e9", [A, Char(0xE9)], (2, 2)),
        (".[^a]", [CharClass((), True), CharClass(((97, 97),), True)], (2, 2)),
        ("[a-c_][^a-c]", [CharClass(((97, 99), (95, 95))), CharClass(((97, 99),), True)], (2, 2)),
        (r"\d\D\s\S\w\W", [CharClass((category,)) for category in CATEGORIES], (6, 6)),
        (r"^\A$\Z\b\B", list(map(Anchor, ["start"] * 2 + ["end"] * 2 + ["word"] * 2)), (0, 0)),
        ("(ab)(?:c)(?P<n>a)", [Group((A, B)), C, Group((A,))], (4, 4)),
        ("(?i:a)(?-i:b)", [Group((A,), ignores_case=True), Group((B,))], (2, 2)),
        ("ab|c|", [Alternation(((A, B), (C,), ()))], (0, 2)),
        ("a?(?:bc){2,5}?", [Repeat(0, 1, (A,)), Repeat(2, 5, (B, C))], (4, 11)),
        ("a*b+?", [Repeat(0, None, (A,)), Repeat(1, None, (B,))], (1, ENDLESS)),
        ("(?=a)(?!a)(?<=a)(?!)", [Unsupported()] * 4, (0, 0)),
        (r"(a)\1(?(1)b|c)(?>a)a?+", [Group((A,)), *[Unsupported()] * 4], (4, 5)),
    ],
)
def test_each_construct_has_its_node_and_its_width(source, nodes, width):
    tree = parse_regex(source)
    assert tree == Group(tuple(nodes))
    summed = [sum(node.width[end] for node in tree.body) for end in (0, 1)]
    for shortest, longest in (tree.width, summed):
        assert (shortest, min(longest, ENDLESS)) == width


def test_a_flag_of_the_whole_expression_is_seen():
    assert parse_regex("(?i)a") == Group((A,), ignores_case=True)


@pytest.mark.parametrize(
    "source", ["(", r"\p{L}", "a{99999999999}", "(" * 900 + ")" * 900], ids=lambda s: s[:9]
)
def test_what_the_parser_cannot_read_is_refused(source):
    with pytest.raises(Unenforceable, match="invalid or not supported"):
        parse_regex(source)
