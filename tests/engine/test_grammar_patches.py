"""Fails when xgrammar prints or logs otherwise, since that would drop a constraint in silence."""

import pytest
import xgrammar

from llm_engine import InvalidRequest
from llm_engine.decoding.grammar import patches
from llm_text.grammar import formats

BYTES = xgrammar.TokenizerInfo([bytes([i]) for i in range(128)] + [b""], stop_token_ids=[128])


def source_of(**schema):
    return formats.source({"type": "json_schema", "json_schema": schema})


def accepts(rules, text):
    matcher = xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(BYTES).compile_grammar(rules))
    return matcher.accept_string(text) and matcher.is_completed()


@pytest.mark.parametrize(
    ("limit", "valid", "invalid"),
    [
        ({"maxLength": 3}, "ab", "a\tb"),
        ({"minLength": 2}, "ab", "a\x01b"),
        ({"pattern": "^(a+b+)?$"}, "aab", "bb"),
    ],
)
def test_each_patch_still_matches_and_is_still_needed(limit, valid, invalid):
    source = source_of(type="string", **limit)
    printed, patched = (
        str(xgrammar.Grammar.from_structural_tag(source)),
        patches.patched_rules(source),
    )
    assert patches.needs_patching(source)
    assert accepts(printed, f'"{invalid}"'), "xgrammar is mended: delete the patch"
    assert (accepts(patched, f'"{valid}"'), accepts(patched, f'"{invalid}"')) == (True, False)


def test_the_rules_of_two_patterns_are_kept_apart_and_literals_left_alone():
    first, second = ({"type": "string", "pattern": p} for p in (r"^root\.[root]$", "^(x|y)+$"))
    rules = patches.patched_rules(source_of(type="array", prefixItems=[first, second], items=False))
    assert "Regex(" not in rules
    assert (accepts(rules, '["root.t", "xy"]'), accepts(rules, '["xy", "root.t"]')) == (True, False)


def test_a_warning_on_xgrammars_stderr_refuses_the_grammar_and_names_no_source_file(compiler):
    both = source_of(allOf=[{"type": "integer"}, {"minimum": 3}])  # it keeps neither
    with pytest.raises(InvalidRequest, match=r"compiled: Warning: [^/]*allOf"):
        compiler.compile(both).result()
    with pytest.raises(InvalidRequest, match=r"compiled: [^/\[]*is not defined"):
        compiler.compile(formats.source({"type": "grammar", "grammar": "root ::= x"})).result()
