"""The ways in which a grammar spells values: as JSON, or as one of the tool formats does."""

import json
from typing import Any, Literal, Protocol

from llm_proto.number_range import NumberRange
from llm_text.grammar.budget import Unenforceable
from llm_text.grammar.lark import LarkWriter
from llm_text.grammar.regex import tree
from llm_text.grammar.regex.derivatives import Derivatives
from llm_text.grammar.regex.parser import parse
from llm_text.grammar.regex.tree import ANYTHING, NOTHING, Regex, Words
from llm_text.grammar.schema.members import Punctuation
from llm_text.grammar.schema.numbers import needs_guard, number_terminal
from llm_text.grammar.schema.values import ANY_VALUE, Values
from llm_text.grammar.user_lark import UserLark

Kind = Literal["null", "boolean", "number", "string", "array", "object"]
# Bare text that stands for a value of another type, if a property may have that type.
BARE_VALUES: dict[Kind, str] = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[[\s\S]*",
    "object": r"\{[\s\S]*",
}
_BARE_VALUES = {kind: parse(pattern) for kind, pattern in BARE_VALUES.items()}
_BARE_KEY = parse(r"""[^\s<>"'=:,(){}\[\]]+""")
_PYTHON_LITERALS = {"null": "None", "true": "True", "false": "False"}


class ValueSymbols(Protocol):
    """Gives the symbol of a set of values, as JSON has them."""

    def __call__(self, values: Values, /, *, is_outermost: bool = False) -> str: ...


class JsonNotation:
    """JSON, with at most `whitespace` characters between two of its tokens."""

    is_json = True  # and so the guard can follow a container
    has_own_root = False  # the outermost object is not JSON, although its values are
    sorts_keys = False

    def __init__(
        self, writer: LarkWriter, derivatives: Derivatives, format: dict[str, Any]
    ) -> None:
        self._writer, self._derivatives = writer, derivatives
        self._space = rf"[ \n\t]{{0,{format['max_whitespace_cnt']}}}"
        self._marks: dict[str, str] = format.get("notation", {})
        given = format.get("input_grammar")  # of a custom tool, for its one string
        self._input = UserLark(**given, budget=derivatives.budget) if given else None

    def punctuation(self, brackets: str, is_root: bool) -> Punctuation:
        space, lexeme = self._space, self._writer.lexeme
        opening, closing = (f"\\{bracket}" for bracket in brackets)
        signs = (
            f"/{opening}{space}/",
            f"/{space},{space}/",
            f"/{space}{closing}/",
            f'"{brackets[1]}"',
        )
        return Punctuation(*map(lexeme, signs))

    def string(self, texts: Regex) -> str:
        if self._input is None:
            return self._writer.string(texts)
        if self._input.texts is not None:
            return self._writer.string(self._input.texts)
        quote = self._writer.text(tree.words(['"']))
        return f"{quote} {self._input.symbol(self._writer, is_json=True)} {quote}"

    def property(self, keys: Regex, values: Values, symbols: ValueSymbols, is_root: bool) -> str:
        colon = self._writer.lexeme(f"/:{self._space}/")
        return f"{self._writer.string(keys)} {colon} {symbols(values)}"

    def _fixed(self, text: str) -> str:
        return self._writer.lexeme(json.dumps(text)) if text else '""'

    def _bare_key(self, before: str, keys: Regex, after: str) -> str:
        keys = keys if isinstance(keys, Words) else self._derivatives.meet(keys, _BARE_KEY)
        return self._between(before, keys, after)

    def _bare_text(self, before: str, texts: Regex, after: str) -> str:
        """Text with no escapes, which therefore cannot hold the marker that ends it."""
        if self._input is not None:
            if self._input.texts is None:
                inner = self._input.symbol(self._writer, is_json=False)
                return f"{self._fixed(before)} {inner} {self._fixed(after)}"
            texts = self._input.texts
        ended = tree.sequence(ANYTHING, tree.words([after.strip()]), ANYTHING)
        return self._between(before, self._derivatives.meet(texts, tree.complement(ended)), after)

    def _between(self, before: str, texts: Regex, after: str) -> str:
        if texts is NOTHING:
            raise Unenforceable("pattern", "this model's tool format cannot write such a string")
        if isinstance(texts, Words):
            return self._writer.text(tree.words(before + word + after for word in texts.words))
        return self._writer.text(tree.sequence(tree.words([before]), texts, tree.words([after])))


class PythonNotation(JsonNotation):
    """Keyword arguments in parentheses, whose values are JSON or Python's literals."""

    has_own_root = True

    def punctuation(self, brackets: str, is_root: bool) -> Punctuation:
        return super().punctuation("()" if is_root else brackets, is_root)

    def property(self, keys: Regex, values: Values, symbols: ValueSymbols, is_root: bool) -> str:
        if not is_root:
            return super().property(keys, values, symbols, is_root)
        literals = (self._fixed(_PYTHON_LITERALS[word]) for word in sorted(values.literals))
        value = self._writer.rule(symbols(values, is_outermost=True), *literals)
        return f"{self._bare_key('', keys, '=')} {value}"


class QuoteTokenNotation(JsonNotation):
    """Like JSON, but keys are bare and in order, and strings stand between tokens, unescaped."""

    is_json, sorts_keys = False, True

    def string(self, texts: Regex) -> str:
        return self._bare_text(self._marks["quote"], texts, self._marks["quote"])

    def property(self, keys: Regex, values: Values, symbols: ValueSymbols, is_root: bool) -> str:
        return f"{self._bare_key('', keys, ':')} {symbols(values)}"


class TagNotation(JsonNotation):
    """Each argument between tags: a string as it is, and any other value as JSON."""

    has_own_root = True

    def punctuation(self, brackets: str, is_root: bool) -> Punctuation:
        return Punctuation("", "", '""', '""') if is_root else super().punctuation(brackets, False)

    def property(self, keys: Regex, values: Values, symbols: ValueSymbols, is_root: bool) -> str:
        if not is_root:
            return super().property(keys, values, symbols, is_root)
        marks, texts, options = self._marks, values.strings, []
        if values == ANY_VALUE and not marks["before_json"]:  # any text is some value
            values = Values(strings=ANYTHING)
        if not marks["before_json"]:  # then only its spelling tells a string from another value
            others = (_BARE_VALUES[kind] for kind in kinds_of(values) - {"string"})
            texts = self._derivatives.meet(texts, tree.complement(tree.either(*others)))
        if texts is not NOTHING:
            key = self._bare_key(marks["before_key"], keys, marks["before_value"])
            options.append(f"{key} {self._bare_text('', texts, marks['after_value'])}")
        if others_written := self._other_values(values, symbols):
            before = marks["before_json"] or marks["before_value"]
            key = self._bare_key(marks["before_key"], keys, before)
            options += (f"{key} {value}" for value in others_written)
        if not options:
            raise Unenforceable("pattern", "this model's tool format cannot write such a string")
        return options[0] if len(options) == 1 else self._writer.rule(*options)

    def _other_values(self, values: Values, symbols: ValueSymbols) -> list[str]:
        """With the end tag. A scalar is one lexeme with it, or a string's would outlast it."""
        after = self._marks["after_value"]
        words = [w for word in sorted(values.literals) for w in (word, _PYTHON_LITERALS[word])]
        guarded: tuple[NumberRange, ...] = tuple(filter(needs_guard, values.numbers))
        scalars = [f'"{word}"' for word in words]
        scalars += [number_terminal(one) for one in values.numbers if one not in guarded]
        options = (
            [self._writer.lexeme(f"({' | '.join(scalars)}) {json.dumps(after)}")] if scalars else []
        )
        if guarded or values.arrays or values.objects:
            rest = Values(numbers=guarded, arrays=values.arrays, objects=values.objects)
            options.append(f"{symbols(rest, is_outermost=True)} {self._fixed(after)}")
        return options


NOTATIONS = {
    "json": JsonNotation,
    "python": PythonNotation,
    "quote_token": QuoteTokenNotation,
    "tags": TagNotation,
}


def kinds_of(values: Values) -> set[Kind]:
    present: dict[Kind, object] = {
        "null": "null" in values.literals,
        "boolean": values.literals - {"null"},
        "number": values.numbers,
        "string": values.strings is not NOTHING,
        "array": values.arrays,
        "object": values.objects,
    }
    return {kind for kind, members in present.items() if members}
