"""Reads the forms in which the offline API takes its prompts, and their options."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from llm_proto.errors import InvalidRequest
from llm_text import MediaSource, classified_input

T = TypeVar("T")
# Text, token ids, or a mapping with "prompt" or "prompt_token_ids", and perhaps "cache_salt" and
# "multi_modal_data". For an encoder-decoder model also a mapping with two of those, as
# "encoder_prompt" and "decoder_prompt".
Prompt = str | list[int] | Mapping[str, Any]
_MANY = (list, tuple, np.ndarray)


@dataclass(frozen=True)
class PromptInput:
    """One prompt, whatever form it came in."""

    content: Any  # text, or token ids
    cache_salt: str | None = None
    add_special_tokens: bool = True
    media: Sequence[MediaSource] = ()
    decoder: Any = None  # the decoder's text or token ids, if `content` is the encoder's


def read_prompts(prompts: Any, modalities: Collection[str]) -> list[PromptInput]:
    """Read one prompt or several, for a model that takes those modalities."""
    return [_read(prompt, modalities) for prompt in _each(prompts)]


def read_classified(prompts: Any) -> list[tuple[Any, str | None]]:
    """Read each input of a classifier, which may be a pair of texts, and its cache salt."""
    inputs = [
        PromptInput(one) if isinstance(one, Mapping) and "text" in one else _read(one, ())
        for one in _each(prompts)
    ]
    if any(given.media or given.decoder is not None for given in inputs):
        raise InvalidRequest("prompt: only text can be classified.", "prompt")
    return [(classified_input(given.content), given.cache_salt) for given in inputs]


def _each(prompts: Any) -> Any:
    is_one = not isinstance(prompts, _MANY) or (len(prompts) and isinstance(prompts[0], Integral))
    return [prompts] if is_one else prompts


def _read(prompt: Prompt, modalities: Collection[str]) -> PromptInput:
    fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    if "encoder_prompt" in fields:
        return _read_both(fields, modalities)
    media = fields.get("multi_modal_data") or {}
    if not isinstance(media, Mapping):
        raise InvalidRequest('prompt: multi_modal_data must be as in {"image": picture}.', "prompt")
    known = {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"}
    # A model that takes no images has its own refusal for them.
    if unknown := (fields.keys() - known) or (media.keys() - {"image", *modalities}):
        raise InvalidRequest(f"prompt: {min(unknown)!r} is not supported.", "prompt")
    sources = [
        MediaSource(item, f"multi_modal_data[{i}]", modality)
        for modality, given in media.items()
        for i, item in enumerate(given if isinstance(given, list | tuple) else [given])
    ]
    content = fields.get("prompt_token_ids", fields.get("prompt"))
    return PromptInput(content, fields.get("cache_salt"), media=sources)


def _read_both(fields: Mapping[str, Any], modalities: Collection[str]) -> PromptInput:
    if unknown := fields.keys() - {"encoder_prompt", "decoder_prompt"}:
        raise InvalidRequest(f"prompt: {min(unknown)!r} cannot be beside encoder_prompt.", "prompt")
    decoder = _read("" if (given := fields.get("decoder_prompt")) is None else given, ())
    if decoder.media or decoder.cache_salt:
        raise InvalidRequest("prompt: decoder_prompt takes only text or token ids.", "prompt")
    return replace(_read(fields["encoder_prompt"], modalities), decoder=decoder.content)


def one_each(name: str, values: T | Sequence[T], count: int) -> Sequence[T]:
    """A value for each prompt, from one for all or from a sequence."""
    if not isinstance(values, Sequence):
        return [values] * count
    if len(values) != count:
        raise InvalidRequest(f"{name}: there are {len(values)} for {count} prompts.", name)
    return values
