"""Follows texts through grammars with no model, over tokens that span JSON's signs."""

import json

import numpy as np

from llm_engine.decoding.grammar.compiler import GrammarCompiler
from llm_text.grammar import formats
from llm_text.grammar.lowering import GrammarCache

PIECES = [
    *(
        '",',
        '","',
        '", "',
        '"]',
        '"}',
        '":',
        '":"',
        '": "',
        '""',
        '"a',
        'a"',
        'a",',
        'b","a"',
        '"a"',
    ),
    *("[]", "{}", "[],", "{},", "],[", "},{", "[[", "]]", '["', '{"', '["a","a"', "[1,1", "[[],["),
    *(
        ",1",
        "1,",
        "1]",
        "2}",
        " -",
        "-1",
        ":1",
        '":1',
        "10",
        "12",
        "21",
        "00",
        ".0",
        ".5",
        "0.",
        "e1",
    ),
    *(
        "ab",
        "aa",
        "true",
        "null",
        "false",
        "true,",
        ", ",
        ": ",
        "\\u",
        "00e9",
        "é",
        '\\"',
        "\\n",
        "\n  ",
    ),
]
TOKENS = [bytes([byte]) for byte in range(245)] + [piece.encode() for piece in PIECES] + [b""]
TOKENS[0xC0] = TOKENS[0xC1] = b""  # no UTF-8 has them
END = len(TOKENS) - 1
COMPILER = GrammarCompiler(TOKENS)
_LONGEST_FIRST = sorted(range(END), key=lambda token: -len(TOKENS[token]))
_ENDINGS = [END, *(token for token in range(END) if set(TOKENS[token]) & set(b'"]}'))]
_SIGNS = [token for token in range(END) if token >= 245 or token in b'ab012",:[]{}.-tfn']


class Grammar:
    """A grammar, compiled as a request's would be."""

    def __init__(self, source, unenforced=()):
        self.source, self.unenforced = source, unenforced
        self._compiled = COMPILER.compile(source).result()

    @classmethod
    def of_format(cls, format):
        return cls(*GrammarCache().lower(format))

    @classmethod
    def of(cls, schema, **options):
        """With extra properties allowed, a schema means just what JSON Schema says."""
        return cls.of_format(
            formats.json_value(schema, "schema", **{"allows_extra_keys": True} | options)
        )

    @property
    def is_guarded(self):
        return json.loads(self.source).get("needs_guard", False)

    def matcher(self):
        return self._compiled.matcher([END])

    def accepts(self, text, whole_pieces=True):
        """Whether the masks allow a text, in its longest tokens or byte by byte."""
        matcher = self.matcher()
        tokens = tokenize(text) if whole_pieces else list(text.encode())
        return all(
            token in allowed(matcher) and matcher.accept_token(token) for token in [*tokens, END]
        )

    def next_bytes(self, text):
        matcher = self.matcher()
        assert all(map(matcher.accept_token, tokenize(text)))
        return "".join(chr(token) for token in allowed(matcher) if 32 < token < 127)

    def wander(self, rng, patience=40, most=400):
        """Take random tokens, and endings once out of patience. None if the text does not end."""
        matcher, text = self.matcher(), b""
        for step in range(most):
            options = allowed(matcher).tolist()
            assert options, f"a dead end after {text!r}"
            liked = _ENDINGS if rng.random() < step / patience else _SIGNS
            if rng.random() < 0.9:
                options = sorted(set(liked).intersection(options)) or options
            token = rng.choice(options)
            assert matcher.accept_token(token), (text, TOKENS[token])
            if token == END:
                return text.decode()
            text += TOKENS[token]
        return None


def allowed(matcher):
    masks = np.zeros((1, -(-len(TOKENS) // 32)), np.int32)
    matcher.fill_next_token_bitmask(masks, 0)
    return np.unpackbits(masks.view(np.uint8), bitorder="little").nonzero()[0]


def tokenize(text):
    rest, tokens = text.encode(), []
    while rest:
        tokens.append(next(t for t in _LONGEST_FIRST if TOKENS[t] and rest.startswith(TOKENS[t])))
        rest = rest[len(TOKENS[tokens[-1]]) :]
    return tokens
