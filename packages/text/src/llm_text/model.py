"""Lowers prompts and conversations to requests of token ids."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.fields import checked
from llm_proto.model_files import ModelFiles
from llm_proto.request import CacheSalt, Priority, Request, Tokens, prompt_too_long
from llm_proto.sampling import SamplingParams, TokenId
from llm_text.chat import ChatTemplate
from llm_text.choice import ChoiceDecoder
from llm_text.tokenizer import Tokenizer

# From the names in generation_config.json to ours.
_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}


class TextModel:
    """The text side of a model: its tokenizer, chat template, EOS tokens and sampling defaults."""

    def __init__(self, files: ModelFiles, chat_template: str | None = None) -> None:
        self.tokenizer = Tokenizer(files)
        named = self.tokenizer.named_tokens
        source = chat_template or _find_template(files, self.tokenizer.config)
        self._template = ChatTemplate(source, named) if source else None
        generation = files.read_json("generation_config.json")
        self._defaults: dict[str, Any] = {
            ours: generation[theirs]
            for theirs, ours in _DEFAULTS.items()
            if generation.get(theirs) is not None
        }
        eos = generation.get("eos_token_id", files.read_json("config.json").get("eos_token_id"))
        ids = [*(eos if isinstance(eos, list) else [eos])]
        ids.append(self.tokenizer.token_id(named.get("eos_token", "")))
        self.eos_token_ids = tuple(dict.fromkeys(i for i in ids if i is not None))
        try:
            SamplingParams(**self._defaults)
        except InvalidRequest as error:
            raise SetupError(f"In the model's generation_config.json, {error}") from None
        self._request_ids = itertools.count(1)

    def defaults(self, max_model_len: int) -> dict[str, Any]:
        """The sampling parameters of generation_config.json."""
        if self._defaults.get("max_tokens", 0) > max_model_len:
            return self._defaults | {"max_tokens": max_model_len}
        return self._defaults

    def render_chat(
        self,
        messages: Sequence[Any],
        add_generation_prompt: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for a conversation. It has its special tokens, so encode it with no more."""
        if self._template is None:
            raise InvalidRequest(
                "messages: this model has no chat template. Use completions, or give it one with "
                "--chat-template.",
                "messages",
            )
        return self._template.render(messages, add_generation_prompt, options or {})

    def encode(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Tokens:
        """Token ids are taken as they are, with nothing added."""
        if isinstance(prompt, str):
            return np.array(self.tokenizer.encode(prompt, add_special_tokens), np.int32)
        return np.array(checked("prompt", prompt, list[TokenId]), np.int32)

    def refuse_if_far_too_long(self, prompt: object, max_model_len: int) -> None:
        """Tokenizing takes hundreds of bytes a character, so try ever longer beginnings first."""
        size = 6 * max_model_len
        while isinstance(prompt, str) and len(prompt) > size:
            if len(self.tokenizer.encode(prompt[:size])) > 2 * max_model_len:
                raise prompt_too_long(f"over {2 * max_model_len:,}", max_model_len)
            size *= 2

    def lower(
        self,
        prompt: Tokens,
        params: SamplingParams,
        *,
        first_index: int = 0,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> list[ChoiceDecoder]:
        """A request for each of the `n` choices, inside the decoder that will read its tokens."""
        priority = checked("priority", priority, Priority)
        cache_salt = checked("cache_salt", cache_salt, CacheSalt | None)
        seed = secrets.randbits(62) if params.seed is None else params.seed
        decoders = []
        for i in range(params.n):
            own = params.for_choice(_choice_seed(seed, i))
            request = Request(
                next(self._request_ids), prompt, own, self.eos_token_ids, priority, cache_salt
            )
            decoders.append(ChoiceDecoder(self.tokenizer, request, first_index + i))
        return decoders


def _choice_seed(seed: int, choice: int) -> int:
    """seed + choice, wrapped to 64 bits. It steps over -1, which means no seed."""
    return (seed + choice + (seed < -1 <= seed + choice) + 2**63) % 2**64 - 2**63


def _find_template(files: ModelFiles, config: Mapping[str, Any]) -> str | None:
    path = files.folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text("utf-8-sig")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template
