"""The text side of an encoder-decoder model: a prompt is its encoder's, and a reply a new text."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from llm_proto.errors import InvalidRequest
from llm_proto.media import TEXT, Media
from llm_proto.request import Tokens, input_too_long, prompt_too_long
from llm_proto.sampling import SamplingParams
from llm_text.grammar.formats import FIELD, Format
from llm_text.tokenizer import Tokenizer, TooLong

_CONTENTS = "messages | map(attribute='content') | select | join('\\n\\n')"


def default_template(tokenizer: Tokenizer) -> str:
    """A chat template for a model that has none: the messages' texts, without their roles."""
    before, after = (json.dumps(_spelled(tokenizer, ids)) for ids in tokenizer.frame)
    return f"{{{{ {before} ~ ({_CONTENTS}) ~ {after} }}}}"


class EncoderDecoderPrompts:
    """Makes the encoder's input and the decoder's prompt, as `generate` in transformers does."""

    def __init__(self, tokenizer: Tokenizer, start: Sequence[int]) -> None:
        """`start` is the decoder's start token, and then any that the checkpoint forces."""
        self._tokenizer, self._start = tokenizer, list(start)

    def encode_within(
        self,
        prompt: Any,
        add_special_tokens: bool,
        params: SamplingParams,
        max_model_len: int,
        too_long: TooLong = prompt_too_long,
        cache_scope: str | None = None,
    ) -> Tokens:
        """Encode the encoder's text, which may fill the limit. A cut keeps the special tokens."""
        if (keep := params.truncate_prompt_tokens) is not None:
            keep = max_model_len if keep == -1 else keep
            side = params.truncation_side or self._tokenizer.truncation_side
            params = replace(params, truncate_prompt_tokens=keep, truncation_side=side)
        too_long = input_too_long if too_long is prompt_too_long else too_long
        how = add_special_tokens, params, max_model_len, too_long, cache_scope
        tokens = self._tokenizer.encode_within(prompt, *how)
        if len(tokens) != keep or not isinstance(prompt, str):
            return tokens
        before, after = self._tokenizer.frame
        is_framed = add_special_tokens or prompt.endswith(_spelled(self._tokenizer, after))
        if not is_framed or len(tokens) < len(before) + len(after):
            return tokens
        inner = tokens[len(before) : len(tokens) - len(after)]
        return np.array([*before, *inner, *after], np.int32)

    def encoder_input(self, tokens: Tokens) -> Media:
        return Media.of(TEXT, tokens, 0, len(tokens))

    def decoder_prompt(self, given: str | Sequence[int] | None = None) -> Tokens:
        """The decoder's first tokens. Text follows them all, and ids only the start token."""
        if given is None or isinstance(given, str):
            return np.array([*self._start, *self._tokenizer.encode(given or "", False)], np.int32)
        ids = self._tokenizer.encode_prompt(given).tolist()
        rest = ids[1:] if ids[:1] == self._start[:1] else ids
        return np.array([self._start[0], *(rest or self._start[1:])], np.int32)

    def check_constraint(self, constraint: Format) -> None:
        """Raise `InvalidRequest` if it asks for a JSON object, and no token can open one."""
        schema, tokenizer = constraint.get("json_schema"), self._tokenizer
        is_object = isinstance(schema, dict) and schema.get("type") == "object"
        if is_object and "{" not in tokenizer.decode(tokenizer.encode("{", False)):
            raise InvalidRequest(
                f"{FIELD}: this model's vocabulary has no '{{', so it cannot write a JSON object. "
                "Ask for a choice or a regular expression.",
                FIELD,
            )

    def begins_with_space(self, decoder_prompt: Tokens) -> bool:
        """Whether the reply's first token brings a space that is no part of its text."""
        tokenizer = self._tokenizer
        return tokenizer.drops_first_space and tokenizer.special_ids >= {*decoder_prompt.tolist()}


def _spelled(tokenizer: Tokenizer, ids: list[int]) -> str:
    return "".join(tokenizer.token_name(token) or "" for token in ids)
