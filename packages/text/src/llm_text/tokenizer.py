"""A model's tokenizer, read with `tokenizers` alone: `transformers` would load torch."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.model_files import ModelFiles

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the rest take the code points from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()


class Tokenizer:
    def __init__(self, files: ModelFiles) -> None:
        path = files.folder / "tokenizer.json"
        if not path.is_file():
            raise SetupError(
                f"{files.name!r} has no tokenizer.json. Load its tokenizer in transformers and "
                "call save_pretrained to write one."
            )
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"Cannot read {path}: {error}.") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self.config = files.read_json("special_tokens_map.json")
        self.config |= files.read_json("tokenizer_config.json")
        self._add_configured_tokens(self.config.get("added_tokens_decoder") or {})
        added = self._inner.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self._bytes: dict[int, bytes] = {i: token.content.encode() for i, token in added.items()}
        self._is_byte_level = "ByteLevel" in repr(self._inner.decoder)
        self._has_byte_fallback = "ByteFallback" in repr(self._inner.decoder)

    @property
    def named_tokens(self) -> dict[str, str]:
        """Such as `eos_token`."""
        values = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self.config.items()
            if name.endswith("_token")
        }
        return {name: value for name, value in values.items() if isinstance(value, str)}

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that are added before a text, and after it."""
        encoding = self._inner.encode("a")
        own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._inner.token_to_id(token)
        return token_id

    def token_name(self, token_id: int) -> str | None:
        """As the vocabulary spells it."""
        name: str | None = self._inner.id_to_token(token_id)
        return name

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InvalidRequest(f"prompt: it is not valid Unicode ({error}).", "prompt") from None
        # Only the batch form lets go of the GIL.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._inner.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that has begun. It may be part of a character."""
        data = self._bytes.get(token_id)
        if data is None:
            data = self._bytes[token_id] = self._find_bytes(token_id)
        return data

    def _find_bytes(self, token_id: int) -> bytes:
        token = self._inner.id_to_token(token_id)
        if token is None:  # models pad their vocabulary beyond the tokenizer's
            return b""
        if self._is_byte_level and all(char in _BYTE_LEVEL for char in token):
            return bytes(_BYTE_LEVEL[char] for char in token)
        if self._has_byte_fallback and (byte := _BYTE_FALLBACK.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders drop the space that starts a text, so put something before the token.
        decoder = self._inner.decoder
        return str(decoder.decode(["a", token])[1:] if decoder else f" {token}").encode()

    def _add_configured_tokens(self, configured: dict[str, dict[str, Any]]) -> None:
        """Fine-tunes sometimes list their new tokens in tokenizer_config.json alone."""
        known = self._inner.get_added_tokens_decoder()
        for token_id in sorted(set(map(int, configured)) - known.keys()):
            token = configured[str(token_id)]
            options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
            self._inner.add_tokens([tokenizers.AddedToken(token["content"], **options)])
