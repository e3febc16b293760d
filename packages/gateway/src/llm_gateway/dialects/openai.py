"""What OpenAI's routes have in common: options, envelopes, usage and errors."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from llm_gateway.dialects.base import Json, ServedModel, UnknownModel
from llm_gateway.generation import Generation, GenerationFailed
from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.fields import pick_fields
from llm_proto.request import Tokens
from llm_proto.sampling import SamplingParams
from llm_text import Delta, TokenLogprob

MAX_CHOICES = 1024

# Options that would change the answer and are not built, each with the values that ask for
# nothing. Any other value is refused, since a constraint must never be dropped in silence.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "repetition_detection": (),
    "response_format": ({"type": "text"},),
    "structural_tag": (),
    "structured_outputs": ({},),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


@dataclass(kw_only=True)
class StreamOptions:
    include_usage: bool | None = None


@dataclass(kw_only=True)
class Options:
    """The fields of both routes that are not sampling parameters."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False


class OpenAICall(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Json, options: Options, model: ServedModel) -> None:
        if options.model:
            model.check_name(options.model)
        for name, harmless in _UNSUPPORTED.items():
            if body.get(name) is not None and body[name] not in harmless:
                raise InvalidRequest(f"{name}: not supported.", name, "unsupported_parameter")
        if body.get("stream_options") and not options.stream:
            raise InvalidRequest("stream_options: it needs stream to be true.", "stream_options")
        if body.get("prompt_logprobs") is not None and options.stream:
            raise InvalidRequest("prompt_logprobs: they cannot be streamed.", "prompt_logprobs")
        self.stream = options.stream
        self._options = options
        self._text = model.text
        self._defaults = model.text.defaults(model.max_model_len)
        self._started: set[int] = set()
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": options.model or model.names[0],
        }

    def _sampling_params(self, body: Json, default_tokens: int | None, own: Json) -> SamplingParams:
        """Later wins: the route's default, the model's defaults, the request, and `own`."""
        given = pick_fields(SamplingParams, body)
        values: Json = {"max_tokens": default_tokens, **self._defaults, **given, **own}
        return SamplingParams(**values)

    def _lower(self, prompts: list[Tokens], params: SamplingParams) -> None:
        self._n = params.n
        self.choices = [
            choice
            for i, prompt in enumerate(prompts)
            for choice in self._text.lower(
                prompt,
                params,
                first_index=i * params.n,
                priority=self._options.priority,
                cache_salt=self._options.cache_salt,
            )
        ]

    @abstractmethod
    def _content(self, delta: Delta, first: bool) -> Json:
        """The route's own part of a choice: its text and its logprobs."""

    def _choice(self, delta: Delta) -> Json:
        first = delta.index not in self._started
        self._started.add(delta.index)
        choice = {"index": delta.index, **self._content(delta, first)}
        choice["finish_reason"], choice["stop_reason"] = delta.finish_reason, delta.stop_reason
        if self._options.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        return [{**self._envelope, "choices": [self._choice(delta)]} for delta in deltas]

    def last_chunks(self, generation: Generation) -> list[Json]:
        if not self._options.stream_options.include_usage:
            return []
        return [{**self._envelope, "choices": [], "usage": self._usage(generation)}]

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        choices = [self._choice(reply) for reply in replies]
        return {**self._envelope, "choices": choices, "usage": self._usage(generation)}

    def field_name(self, field: str) -> str:
        return field

    def _usage(self, generation: Generation, output_tokens: int | None = None) -> Json:
        usage = generation.usage(self._n)
        output_tokens = usage.output_tokens if output_tokens is None else output_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": usage.prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def prompt_logprobs_json(entries: list[TokenLogprob]) -> list[Json | None]:
    """vLLM's form: for each prompt token but the first, its candidates by token id."""
    return [None] + [
        {
            str(c.token_id): {"logprob": c.logprob, "rank": c.rank, "decoded_token": c.text}
            for c in entry.candidates
        }
        for entry in entries
    ]


def error_json(
    message: str, status: int, param: str | None = None, code: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: Exception) -> tuple[int, Json] | None:
    """The status and body for an error that is meant for users."""
    match error:
        case InvalidRequest():
            return 400, error_json(str(error), 400, error.field, error.code)
        case UnknownModel():
            return 404, error_json(str(error), 404, "model", "model_not_found")
        case Unavailable():
            return 503, error_json(str(error), 503, code="unavailable")
        case GenerationFailed():
            return 500, error_json(str(error), 500, code="generation_failed")
    return None
