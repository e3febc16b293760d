"""Reads a pattern as the set of strings in which it matches."""

from functools import lru_cache

from llm_text.grammar.budget import MAX_STEPS, Budget, Unenforceable
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.lookarounds import without_lookarounds
from llm_text.grammar.regex.parser import parse
from llm_text.grammar.regex.tree import Regex

MAX_PATTERN_CHARS = 8192
_MOST_STEPS = MAX_STEPS // 3  # so that a schema which is not strict can go on without the pattern


def strings_with(source: str, budget: Budget) -> Regex:
    if len(source) > MAX_PATTERN_CHARS:
        raise Unenforceable("pattern", f"it is over {MAX_PATTERN_CHARS:,} characters")
    result, steps = _containing(source)
    budget.spend_once(source, steps)
    if isinstance(result, str):
        raise Unenforceable("pattern", result)
    return result


@lru_cache(512)  # requests repeat their patterns
def _containing(source: str) -> tuple[Regex | str, int]:
    """The strings, or why they cannot be enforced, and the steps that it takes to know."""
    budget = Budget(_MOST_STEPS)
    try:
        budget.spend(len(source) // 2)
        anywhere = tree.sequence(tree.ANYTHING, parse(source, budget), tree.ANYTHING)
        return without_lookarounds(anywhere, budget), budget.spent
    except Unenforceable as error:
        if error.keyword == "size":
            return "it needs too large an automaton", _MOST_STEPS
        return str(error).removeprefix("pattern: "), budget.spent
