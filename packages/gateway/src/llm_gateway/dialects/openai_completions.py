"""OpenAI's POST /v1/completions."""

import codecs
import copy
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from llm_gateway.dialects import llama_cpp
from llm_gateway.dialects.base import Json, Prompts, each_prompt
from llm_gateway.dialects.json_text import JsonArray
from llm_gateway.dialects.openai import (
    MAX_CHOICES,
    CommonOptions,
    OpenAIRequest,
    prompt_logprobs_json,
)
from llm_gateway.generation.generation import Generation
from llm_gateway.models import ServedModel
from llm_proto.errors import InvalidRequest
from llm_proto.sampling import SamplingParams
from llm_proto.validation.fields import parse_fields
from llm_text import Candidate, Delta, TokenLogprob


@dataclass(kw_only=True)
class CompletionOptions(CommonOptions):
    """The fields of a completion that are not sampling parameters."""

    prompt: Prompts
    max_tokens: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class _Offsets:
    """Counts characters, which may span tokens."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._count = 0

    def of(self, token: bytes) -> int:
        offset = self._count
        self._count += len(self._utf8.decode(token))
        return offset


@dataclass(frozen=True)
class _Echo:
    """The part of its prompt that a choice repeats. It is made once for all `n`."""

    text: str
    logprobs: dict[str, JsonArray]
    offsets: _Offsets  # as they stand after it
    fields: Json


class CompletionRequest(OpenAIRequest):
    """A text completion request: one prompt or more, and `n` choices for each."""

    fields = (SamplingParams, CompletionOptions)
    id_prefix = "cmpl"
    operation = whole_object = chunk_object = "text_completion"
    aliases: ClassVar = llama_cpp.ALIASES | {
        "n_probs": ("logprobs", (0,)),
        "max_completion_tokens": ("max_tokens", ()),
    }
    repeats_prompt = True

    def _prepare(self, body: Json, model: ServedModel) -> None:
        options = parse_fields(CompletionOptions, body)
        self._begin(body, options, model)
        self._echo = options.echo
        # To score a prompt and no more, ask the engine for one token, and leave it out.
        self._echo_only = options.echo and options.max_tokens == 0
        default = model.max_model_len if body.get("n_predict") == -1 else 16
        params = self._sampling_params(body, default, {"max_tokens": 1} if self._echo_only else {})
        self._logprobs = params.logprobs
        self._wants_prompt_logprobs = params.prompt_logprobs is not None
        if self._echo and params.logprobs is not None:
            params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)

        self._prompts = each_prompt(options.prompt)
        if len(self._prompts) * params.n > MAX_CHOICES:
            raise InvalidRequest(
                f"prompt: {len(self._prompts):,} prompts with n = {params.n} make more than "
                f"{MAX_CHOICES:,} choices. Split the request.",
                "prompt",
            )
        self._offsets: dict[int, _Offsets] = {}  # by choice
        self._echoes: dict[int, _Echo] = {}  # by prompt
        special, longest = options.add_special_tokens, model.max_model_len
        encoded = [model.text.encode_within(p, special, params, longest) for p in self._prompts]
        self._lower(encoded, params)
        if self._echo and params.truncate_prompt_tokens is not None:  # echo only what is kept
            self._prompts = [tokens.tolist() for tokens in encoded]

    def _choice(self, delta: Delta) -> Json:
        if self._echo_only:
            delta = Delta(
                delta.index, prompt_logprobs=delta.prompt_logprobs, finish_reason="length"
            )
        return super()._choice(delta)

    def _usage(self, generation: Generation, output_tokens: int | None = None) -> Json:
        return super()._usage(generation, 0 if self._echo_only else None)

    def _content(self, delta: Delta, first: bool) -> Json:
        content: Json = {"text": delta.text, "logprobs": None}
        echo = self._echo_for(delta) if first else None
        if echo is not None:
            content |= echo.fields | {"text": echo.text + delta.text}
        if self._logprobs is not None:
            if echo is not None:
                self._offsets[delta.index] = copy.deepcopy(echo.offsets)
            own = self._logprobs_json(delta.logprobs, self._offsets[delta.index])
            before = {} if echo is None else echo.logprobs
            content["logprobs"] = own | {key: before[key] + own[key] for key in before}
        return content

    def _echo_for(self, first: Delta) -> _Echo:
        number = first.index // self.choices_per_prompt
        if (known := self._echoes.get(number)) is not None:
            return known
        tokenizer, ids = self._model.text.tokenizer, self.choices[first.index].request.prompt
        text, logprobs, offsets, scores = "", {}, _Offsets(), first.prompt_logprobs
        if self._echo:
            prompt = self._prompts[number]
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        if self._echo and self._logprobs is not None:
            lead = Candidate(int(ids[0]), tokenizer.token_bytes(int(ids[0])), 0, 0)
            logprobs = self._logprobs_json(scores or (), offsets, lead)
        fields: Json = {}
        if self._wants_prompt_logprobs and scores is not None:
            fields["prompt_logprobs"] = prompt_logprobs_json(scores)
        if self._options.return_token_ids:
            fields["prompt_token_ids"] = JsonArray.of(ids.tolist())
        self._echoes[number] = echo = _Echo(text, logprobs, offsets, fields)
        return echo

    def _logprobs_json(
        self, entries: Iterable[TokenLogprob], offsets: _Offsets, lead: Candidate | None = None
    ) -> dict[str, JsonArray]:
        """The logprobs object. `lead` is the prompt's first token, which nothing predicts."""
        tokens, unscored = ([], []) if lead is None else ([lead], [None])

        def top(entry: TokenLogprob) -> Json:
            """The top logprobs by name. Of tokens that decode alike, the likeliest keeps it."""
            tokens.append(entry.chosen)
            by_name: Json = {}
            for candidate in entry.candidates:
                by_name.setdefault(self.token_name(candidate), candidate.logprob)
            return by_name

        tops = JsonArray.of(itertools.chain(unscored, map(top, entries)))
        logprobs = [*unscored, *(token.logprob for token in tokens[len(unscored) :])]
        return {
            "tokens": JsonArray.of(map(self.token_name, tokens)),
            "token_logprobs": JsonArray.of(logprobs),
            "top_logprobs": tops,
            "text_offset": JsonArray.of(offsets.of(token.data) for token in tokens),
        }
