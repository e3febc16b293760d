"""Writes random text of an exact length in tokens."""

import itertools
import random
import re

from llm_proto.errors import SetupError
from llm_text import Tokenizer

_ENOUGH_WORDS = 256
_TRIES = 32


class PromptWriter:
    """Writes prompts from the lower-case words of a tokenizer's vocabulary."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        ids = itertools.takewhile(lambda i: tokenizer.token_name(i) is not None, itertools.count())
        pieces = [
            data.decode()
            for data in map(tokenizer.token_bytes, ids)
            if re.fullmatch(rb" ?[a-z]+", data)
        ]
        # Tokens that begin with a space do not merge with their neighbours.
        words = [piece for piece in pieces if piece.startswith(" ")]
        self._words = words if len(words) >= _ENOUGH_WORDS else pieces
        if not self._words:
            raise SetupError("The tokenizer has no Latin letters to write prompts with.")

    def count(self, text: str, special: bool = False) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=special))

    def write(self, length: int, rng: random.Random, head: str = "", special: bool = False) -> str:
        """Write `head` and then words, `length` tokens in all. `special` counts BOS and such."""
        words: list[str] = []
        for _ in range(_TRIES):
            text = head + "".join(words)
            missing = length - self.count(text, special)
            if not missing and words:
                return text
            if missing > 0:
                words += rng.choices(self._words, k=missing)
            else:
                del words[missing:]
        raise SetupError(f"Cannot write a prompt of exactly {length:,} tokens. Try a longer one.")
