"""POST /v1/completions"""

import codecs
from collections import defaultdict
from dataclasses import dataclass

from llm_gateway.dialects.base import Json, Prompts, ServedModel, each_prompt
from llm_gateway.dialects.openai import MAX_CHOICES, OpenAICall, Options, prompt_logprobs_json
from llm_gateway.generation import Generation
from llm_proto.errors import InvalidRequest
from llm_proto.fields import parse_fields
from llm_proto.sampling import SamplingParams
from llm_text import Delta, TokenLogprob


@dataclass(kw_only=True)
class CompletionOptions(Options):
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


class CompletionCall(OpenAICall):
    fields = (SamplingParams, CompletionOptions)
    id_prefix = "cmpl"
    operation = whole_object = chunk_object = "text_completion"

    def _prepare(self, body: Json, model: ServedModel) -> None:
        options = parse_fields(CompletionOptions, body)
        self._begin(body, options, model)
        self._echo = options.echo
        # To score a prompt and no more, ask the engine for one token, and leave it out.
        self._echo_only = options.echo and options.max_tokens == 0
        params = self._sampling_params(body, 16, {"max_tokens": 1} if self._echo_only else {})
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
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)  # by choice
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
        echoes, tokenizer = first and self._echo, self._model.text.tokenizer
        content: Json = {"text": delta.text, "logprobs": None}
        prompt_ids = self.choices[delta.index].request.prompt
        if echoes:
            prompt = self._prompts[delta.index // self.choices_per_prompt]
            content["text"] = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            content["text"] += delta.text
        if self._logprobs is not None:
            entries = [*(delta.prompt_logprobs or () if echoes else ()), *delta.logprobs]
            lead = tokenizer.token_bytes(int(prompt_ids[0])) if echoes else None
            content["logprobs"] = self._logprobs_json(delta.index, lead, entries)
        if self._wants_prompt_logprobs and delta.prompt_logprobs is not None:
            content["prompt_logprobs"] = prompt_logprobs_json(delta.prompt_logprobs)
        if first and self._options.return_token_ids:
            content["prompt_token_ids"] = prompt_ids.tolist()
        return content

    def _logprobs_json(self, index: int, lead: bytes | None, entries: list[TokenLogprob]) -> Json:
        """`lead` is the prompt's first token, which nothing predicts."""
        tokens = [entry.chosen.data for entry in entries]
        logprobs: list[float | None] = [entry.chosen.logprob for entry in entries]
        tops: list[Json | None] = [_by_text(entry) for entry in entries]
        if lead is not None:
            tokens.insert(0, lead)
            logprobs.insert(0, None)
            tops.insert(0, None)
        return {
            "tokens": [token.decode(errors="replace") for token in tokens],
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": [self._offsets[index].of(token) for token in tokens],
        }


def _by_text(entry: TokenLogprob) -> Json:
    """Of tokens that decode alike, the likeliest keeps the key."""
    by_text: Json = {}
    for candidate in entry.candidates:
        by_text.setdefault(candidate.text, candidate.logprob)
    return by_text
