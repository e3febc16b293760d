"""Keeps the tokens of the turns of recent conversations, since each request repeats most of them.

A tokenizer splits a text at its added tokens first, and encodes what lies between them apart. So a
prompt may be cut in front of such a token, and the ids of the pieces are those of the whole.
"""

import hashlib
import itertools
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from tokenizers import AddedToken

from llm_proto.request import Tokens

_OPENERS = "<["  # no space or word character, which the token before a cut might look at
_MOST_CUTS = 2**13
_ENTRY_BYTES = 320  # beside its tokens


@dataclass(frozen=True)
class Pieces:
    """A prompt's pieces, with the tokens of those that are known."""

    keys: list[bytes]
    known: dict[bytes, Tokens]
    unknown: dict[bytes, str]

    @property
    def missing(self) -> int:
        """The characters that are left to tokenize."""
        return sum(len(self.unknown.get(key, "")) for key in self.keys)


class TokenCache:
    """A bounded cache from pieces of prompts to their tokens, for any thread.

    An entry belongs to one scope, so the time of a request says nothing of the text of another's.
    """

    def __init__(
        self,
        added: Collection[AddedToken],
        encode: Callable[[list[str]], list[list[int]]],
        max_bytes: int = 2**26,
    ) -> None:
        # Plain alternatives, which `re` finds by their first character. A lookahead is slow.
        self._cuts = re.compile("|".join(map(re.escape, _safe_cuts(added))) or "(?!)")
        self._encode = encode
        self._room = max_bytes
        self._entries: OrderedDict[bytes, Tokens] = OrderedDict()
        self._lock = threading.Lock()

    def look_up(self, prompt: str, scope: str) -> Pieces:
        starts = [cut.start() for cut in itertools.islice(self._cuts.finditer(prompt), _MOST_CUTS)]
        texts = [prompt[start:end] for start, end in itertools.pairwise([0, *starts, len(prompt)])]
        salt = _digest(b"", scope)
        pieces = Pieces([_digest(salt, text) for text in texts], {}, {})
        with self._lock:
            for key, text in zip(pieces.keys, texts, strict=True):
                if key in self._entries:
                    self._entries.move_to_end(key)
                    pieces.known[key] = self._entries[key]
                else:
                    pieces.unknown[key] = text
        return pieces

    def complete(self, pieces: Pieces) -> Tokens:
        """Tokenize and keep the unknown pieces, and return the tokens of the whole."""
        encoded = self._encode(list(pieces.unknown.values()))
        new = {k: np.array(ids, np.int32) for k, ids in zip(pieces.unknown, encoded, strict=True)}
        with self._lock:
            for key, tokens in new.items():
                if self._entries.setdefault(key, tokens) is tokens:
                    self._room -= tokens.nbytes + _ENTRY_BYTES
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1].nbytes + _ENTRY_BYTES
        found = pieces.known | new
        return np.concatenate([found[key] for key in pieces.keys])


def _digest(salt: bytes, text: str) -> bytes:
    return hashlib.sha256(salt + text.encode(errors="surrogatepass")).digest()


def _safe_cuts(added: Collection[AddedToken]) -> list[str]:
    """The added tokens that the tokenizer always splits in front of, whatever precedes them."""
    raw = [token for token in added if not token.normalized]  # these are found first
    # What could begin at a cut, and yet reach or look back over it.
    risks = {token.content for token in raw if token.lstrip or token.single_word}
    for token in raw:
        risks |= {token.content[i:] for i, c in enumerate(token.content) if i and c in _OPENERS}
    starts = {risk[:end] for risk in risks for end in range(1, len(risk) + 1)}
    longer = tuple(risks)
    texts = (token.content for token in raw if token.content.startswith(tuple(_OPENERS)))
    return [text for text in texts if text not in starts and not text.startswith(longer)]
