"""The forms in which a request's grammar reaches a worker.

A Lark grammar cannot say that items differ, or that a number is a multiple. For those it names
marks: tokens that no model writes, by which it and the worker's `JsonGuard` inform each other.
"""

from typing import Any

import msgspec

from llm_proto.number_range import NumberRange

# The guard only asks whether these may come next.
JSON_BEGINS = "<|json|>"  # before a value that needs the guard
MEMBERS_DIFFER = "<|distinct|>"  # after the bracket of an array of unique items, or such keys
ENDLESS_STRING = "<|endless|>"  # before a string that can always go on
# It inserts this after an item that equals an earlier one. A unique array has no place for it.
REPEATED = "<|repeated|>"
MAX_NUMBER_RANGES = 128


def in_range(index: int) -> str:
    """The guard asks for this before a number, to learn whether a range applies."""
    return f"<|in:{index}|>"


def not_in_range(index: int) -> str:
    """The guard inserts this before a number that is outside a range that applies."""
    return f"<|out:{index}|>"


class UserGrammar(msgspec.Struct):
    """A grammar as a request gave it."""

    syntax: str  # lark or ebnf
    text: str


class LarkGrammar(msgspec.Struct, tag="lark", omit_defaults=True):
    """A grammar for llguidance. `rules` refers to the parts as `@part0` and so on."""

    rules: str
    parts: list[UserGrammar] = []
    needs_guard: bool = False
    ranges: list[NumberRange] = []
    has_bare_numbers: bool = False  # one of the ranges is for a number that is in no container


class StructuralTag(msgspec.Struct, tag="structural_tag"):
    """A grammar for xgrammar."""

    format: dict[str, Any]


class ThinkingBudget(msgspec.Struct, tag="thinking_budget"):
    """Closes reasoning after so many tokens, within a grammar if there is one."""

    tokens: int
    start: str  # of reasoning, at the start of the output. It is empty if that has begun.
    end: str
    grammar: str | None = None  # as `encode` wrote it


Grammar = LarkGrammar | StructuralTag | ThinkingBudget


def has_end(source: str | None) -> bool:
    """Whether an encoded grammar can be complete, so that only a stop token may follow."""
    return source is not None and not source.endswith('"grammar":null}')


def encode(grammar: Grammar) -> str:
    return msgspec.json.encode(grammar, enc_hook=str).decode()


def decode(source: str) -> Grammar:
    """Raises `msgspec.DecodeError`."""
    grammar: Grammar = msgspec.json.decode(source, type=Grammar, dec_hook=lambda kind, s: kind(s))
    return grammar
