"""All that relies on the form of xgrammar's printed grammars and of its log.

Neither is part of its API. `tests/engine/test_grammar_patches.py` fails when one of them changes.
"""

import re

import xgrammar

# What xgrammar repeats in a string of limited length, and what JSON allows there.
_COUNTED_CHAR, _JSON_CHAR = r"([^\"\\\r\n])", r"([^\"\\\0-\x1f])"
_PATTERN_RULE = re.compile(r'^(\w+) ::= Regex\("(.*)", json_string=true\).*$', re.MULTILINE)
# A literal, or a rule's name.
_TOKEN = re.compile(r'"(?:\\.|[^"])*"|\[(?:\\.|[^\]])*\]|\broot(\w*)')
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+: ")  # a time, and a place in its source


def needs_patching(source: str) -> bool:
    """Whether a structural tag may have a string with a length or a pattern."""
    return '"json_schema"' in source and bool(re.search('Length": |"pattern', source))


def patched_rules(source: str) -> str:
    """A structural tag as EBNF, with new rules for strings that have a length or a pattern.

    xgrammar's own let invalid text through. Its automaton for `(aa?|b)` or `(a+b+)?` accepts more
    than they match, so a pattern goes through its other converter instead. Patterns must already
    exclude what JSON escapes.
    """

    def expand(rule: re.Match[str]) -> str:
        pattern = re.sub(r"\\(.)", r"\1", rule[2])  # it is ASCII, and has no control characters

        def rename(token: re.Match[str]) -> str:
            return token[0] if token[1] is None else rule[1] + token[1].replace("_", "_re")

        return _TOKEN.sub(rename, str(xgrammar.Grammar.from_regex(pattern)))

    rules = str(xgrammar.Grammar.from_structural_tag(source))
    return _PATTERN_RULE.sub(expand, rules.replace(_COUNTED_CHAR, _JSON_CHAR))


def without_log_prefix(text: str) -> str:
    """One of xgrammar's errors or warnings, as a user should read it."""
    return _LOG_PREFIX.sub("", text).strip()
