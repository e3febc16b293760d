"""Lowers prompts and conversations to requests of token ids."""

import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from llm_proto.adapters import Adapter
from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.fields import checked
from llm_proto.images import Image
from llm_proto.model_files import ModelFiles
from llm_proto.request import CacheSalt, Priority, Request, Tokens, input_too_long, prompt_too_long
from llm_proto.sampling import SamplingParams, TokenId
from llm_proto.settings import MediaSettings
from llm_text.chat import ChatTemplate
from llm_text.choice import ChoiceDecoder
from llm_text.conversation import Conversations
from llm_text.grammar import formats
from llm_text.images.layouts import find_layout
from llm_text.images.parts import Source
from llm_text.images.vision import Vision
from llm_text.replies.parser import END_THINK, THINK, ReplyForm, ReplyParser
from llm_text.replies.tools import CALL_FORMATS, Toolbox, detect_format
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
_NEVER_IN_UTF8 = frozenset([0xC0, 0xC1, *range(0xF5, 0x100)])
_NO_TOOLS = Toolbox()
TooLong = Callable[[str, int], InvalidRequest]  # given a prompt's length in words, and the limit


class TextModel:
    """The text side of a model: its tokenizer, chat template, EOS tokens and sampling defaults."""

    def __init__(
        self,
        files: ModelFiles,
        chat_template: str | None = None,
        *,
        call_format: str = "auto",
        reasoning: str = "auto",
        media: MediaSettings | None = None,
    ) -> None:
        """`call_format` is a key of `CALL_FORMATS`; `reasoning` is "think" or "none"."""
        self.tokenizer = Tokenizer(files)
        named = self.tokenizer.named_tokens
        source = chat_template or _find_template(files, self.tokenizer.config)
        self.template = source
        self._calls = CALL_FORMATS.get(call_format) or detect_format(source or "")
        self._thinks = END_THINK in (source or "") if reasoning == "auto" else reasoning == "think"
        self.vision = _find_vision(files, self.tokenizer, media or MediaSettings())
        layout = self.vision.layout if self.vision else None
        self._conversations = (
            Conversations(ChatTemplate(source, named), self._calls, layout) if source else None
        )
        # A parser must see the markers, even where they are special tokens.
        markers = (*self._calls.markers, "</tool_call>", "[ARGS]", THINK, END_THINK)
        self._unmarked_ids = self.tokenizer.special_ids - set(map(self.tokenizer.token_id, markers))
        generation = files.read_json("generation_config.json")
        self._defaults: dict[str, Any] = {
            ours: generation[theirs]
            for theirs, ours in _DEFAULTS.items()
            if generation.get(theirs) is not None
        }
        config = files.read_json("config.json")
        eos = {**(config.get("text_config") or {}), **config, **generation}.get("eos_token_id")
        ids = [*(eos if isinstance(eos, list) else [eos])]
        ids.append(self.tokenizer.token_id(named.get("eos_token", "")))
        self.eos_token_ids = tuple(dict.fromkeys(i for i in ids if i is not None))
        try:
            SamplingParams(**self._defaults)
        except InvalidRequest as error:
            raise SetupError(f"In the model's generation_config.json, {error}") from None
        self._lowers_case = files.read_json("sentence_bert_config.json").get("do_lower_case")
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
        *,
        tools: Toolbox = _NO_TOOLS,
        continue_final_message: bool = False,
    ) -> str:
        """The prompt for a conversation. It has its special tokens, so encode it with no more."""
        if self._conversations is None:
            raise InvalidRequest(
                "messages: this model has no chat template. Use completions, or give it one with "
                "--chat-template.",
                "messages",
            )
        return self._conversations.render(
            messages, tools, options or {}, add_generation_prompt, continue_final_message
        )

    def reply_form(self, prompt: str, tools: Toolbox) -> ReplyForm:
        """What may follow a rendered conversation."""
        ending = prompt.rstrip()
        if not self._thinks or ending.endswith(END_THINK):
            return ReplyForm("no", self._calls, tools)
        return ReplyForm("begun" if ending.endswith(THINK) else "maybe", self._calls, tools)

    def encode(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Tokens:
        """Token ids are taken as they are, with nothing added."""
        if isinstance(prompt, str):
            return np.array(self.tokenizer.encode(prompt, add_special_tokens), np.int32)
        return np.array(checked("prompt", prompt, list[TokenId]), np.int32)

    def encode_within(
        self,
        prompt: Any,
        add_special_tokens: bool,
        params: SamplingParams,
        max_model_len: int,
        too_long: TooLong = prompt_too_long,
    ) -> Tokens:
        """Encode and truncate it, but tokenize little more of it than could be used.

        Tokenizing takes hundreds of bytes a character, so it tries ever longer parts first.
        """
        keep, from_end = params.truncate_prompt_tokens, params.truncation_side == "left"
        ample = 6 * max_model_len  # characters, for most text
        size = min(ample, 2**16)
        enough = max_model_len + min(max_model_len, 1024)  # the tokens next to a cut may differ
        while isinstance(prompt, str) and len(prompt) > size:
            part = prompt[-size:] if from_end else prompt[:size]
            if (count := len(self.tokenizer.encode(part))) > enough:
                if keep is None:
                    raise too_long(f"over {max_model_len:,}", max_model_len)
                prompt = part
            likely = int(1.1 * size * enough / max(count, 1))  # if the rest is as dense
            size = max(2 * size, min(likely, ample))
        tokens = self.encode(prompt, add_special_tokens)
        if keep is None:
            if len(tokens) > max_model_len:  # now, before a request's other prompts are tokenized
                raise too_long(f"{len(tokens):,}", max_model_len)
            return tokens
        keep = max_model_len - 1 if keep == -1 else keep
        return tokens[max(len(tokens) - keep, 0) :] if from_end else tokens[:keep]

    def encode_with_images(
        self,
        prompt: Any,
        sources: Sequence[Source],
        add_special_tokens: bool,
        params: SamplingParams,
        max_model_len: int,
        too_long: TooLong = prompt_too_long,
    ) -> tuple[Tokens, tuple[Image, ...]]:
        """With any images it is slow, and may wait for the network: keep it off an event loop."""
        how = add_special_tokens, params, max_model_len, too_long
        if not sources:
            return self.encode_within(prompt, *how), ()
        if self.vision is None:
            raise sources[0].refusal("this model takes no images")
        if not isinstance(prompt, str):
            raise InvalidRequest("prompt: with images it must be text, not token ids.", "prompt")
        prompt, tiles = self.vision.expand(prompt, sources, max_model_len)
        tokens = self.encode_within(prompt, *how)
        return tokens, self.vision.place(tokens, tiles)

    def encode_to_embed(
        self, prompt: Any, add_special_tokens: bool, params: SamplingParams, max_model_len: int
    ) -> Tokens:
        """Truncation spares the special tokens at its ends, since pooling may depend on them."""
        is_text, keep = isinstance(prompt, str), params.truncate_prompt_tokens
        before, after = self.tokenizer.frame if is_text and add_special_tokens else ([], [])
        if keep is not None:
            keep = (keep if 0 <= keep < max_model_len else max_model_len) - len(before + after)
            if keep <= 0:
                raise InvalidRequest(
                    "truncate_prompt_tokens: it leaves no room for text.", "truncate_prompt_tokens"
                )
            params = replace(params, truncate_prompt_tokens=keep)
        prompt = prompt.lower() if is_text and self._lowers_case else prompt
        inner = self.encode_within(prompt, False, params, max_model_len, input_too_long)
        return np.concatenate([before, inner, after]).astype(np.int32)

    def vocabulary(self, size: int) -> list[bytes]:
        """What each token is to a grammar: nothing if it is special, unless it is a marker."""
        hidden = self._unmarked_ids.union(self.eos_token_ids)
        tokens = (b"" if i in hidden else self.tokenizer.token_bytes(i) for i in range(size))
        return [token if _NEVER_IN_UTF8.isdisjoint(token) else b"" for token in tokens]

    def lower(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        *,
        priority: int = 0,
        cache_salt: str | None = None,
        form: ReplyForm | None = None,
        adapter: Adapter | None = None,
        images: tuple[Image, ...] = (),
    ) -> list[ChoiceDecoder]:
        """A request for each prompt's `n` choices, inside the decoder that will read its tokens."""
        given = params.structured_outputs
        grammar = None if given is None else formats.constraint(given)
        grammar = form.grammar(grammar) if form else grammar
        form = None if form is None or form.is_plain else form
        shared = (
            self.eos_token_ids,
            checked("priority", priority, Priority),
            checked("cache_salt", cache_salt, CacheSalt | None),
            formats.source(grammar) if grammar else None,
            self._bad_words(params.bad_words or ()),
        )
        hidden = self._unmarked_ids if form or grammar else self.tokenizer.special_ids
        hidden = hidden if params.skip_special_tokens else frozenset()
        decoders: list[ChoiceDecoder] = []
        for prompt in prompts:
            seed = secrets.randbits(62) if params.seed is None else params.seed
            for i in range(params.n):
                own = params.for_choice(_choice_seed(seed, i))
                request = Request(
                    next(self._request_ids), prompt, own, *shared, adapter=adapter, images=images
                )
                parser = None if form is None else ReplyParser(form)
                decoders.append(
                    ChoiceDecoder(self.tokenizer, request, len(decoders), hidden, parser)
                )
        return decoders

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each as it is tokenized at the start of a text, and after a space."""
        forms = (space + word.lstrip() for word in words for space in ("", " "))
        tokenized = (tuple(self.tokenizer.encode(form, False)) for form in forms)
        return tuple(dict.fromkeys(filter(None, tokenized)))


def _choice_seed(seed: int, choice: int) -> int:
    """seed + choice, wrapped to 64 bits. It steps over -1, which means no seed."""
    return (seed + choice + (seed < -1 <= seed + choice) + 2**63) % 2**64 - 2**63


def _find_vision(files: ModelFiles, tokenizer: Tokenizer, media: MediaSettings) -> Vision | None:
    if (layout := find_layout(files, media.mm_processor_kwargs)) is None:
        return None
    if (token_id := tokenizer.token_id(layout.token)) is None:
        raise SetupError(f"The tokenizer of {files.name!r} lacks the token {layout.token}.")
    return Vision(layout, token_id, media)


def _find_template(files: ModelFiles, config: dict[str, Any]) -> str | None:
    path = files.folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text("utf-8-sig")
    template = (config | files.read_json("chat_template.json")).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template
