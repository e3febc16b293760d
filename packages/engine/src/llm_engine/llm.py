"""The offline API: generation in this process, with no server."""

import dataclasses
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from llm_engine.decoding.grammar.compiler import GrammarCompiler
from llm_engine.decoding.guides import Matcher
from llm_engine.startup import start_engine
from llm_proto.errors import InvalidRequest
from llm_proto.fields import checked
from llm_proto.model_files import ModelFiles
from llm_proto.request import Request
from llm_proto.sampling import SamplingParams
from llm_proto.settings import EngineSettings
from llm_text import ChoiceDecoder, Delta, TextModel, Tokenizer, TokenLogprob, Toolbox

T = TypeVar("T")
# Text, token ids, or a mapping with "prompt" or "prompt_token_ids", and perhaps "cache_salt".
Prompt = str | list[int] | Mapping[str, Any]
_MANY = (list, tuple, np.ndarray)
Conversation = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # "stop", "length", or "error" if no token was possible
    stop_reason: str | int | None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    metrics: None = None
    lora_request: None = None


@dataclass(frozen=True)
class _Input:
    content: Any  # text, or token ids
    cache_salt: str | None = None
    add_special_tokens: bool = True


class LLM:
    """A loaded model. `settings` are the engine's flags, with underscores: `max_model_len=2048`."""

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | None = None, **settings: Any
    ) -> None:
        engine_settings = EngineSettings(**settings)
        files = ModelFiles(os.fspath(model), engine_settings.revision)
        self._text = TextModel(files, chat_template)
        self._engine = start_engine(files, engine_settings)
        # Ctrl-C must not land in the middle of a step, so steps run off the main thread.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")

    def get_tokenizer(self) -> Tokenizer:
        return self._text.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """From the model's generation_config.json. They apply where a call gives none."""
        return SamplingParams(**self._text.defaults(self._engine.limits.max_model_len))

    def reset_prefix_cache(self) -> None:
        self._thread.submit(self._engine.scheduler.blocks.pool.forget).result()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt. Results are in the order of the prompts."""
        many: Any = prompts
        if not isinstance(many, _MANY) or (len(many) and isinstance(many[0], Integral)):
            many = [prompts]
        return self._run([self._read(p) for p in many], sampling_params, use_tqdm, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several. Tool calls are left in the text."""
        many: Any = checked("messages", messages, list[Any])
        many = many if many and isinstance(many[0], list | tuple) else [many]
        texts = [
            self._text.render_chat(
                conversation,
                add_generation_prompt,
                chat_template_kwargs,
                tools=Toolbox.parse(tools),
                continue_final_message=continue_final_message,
            )
            for conversation in many
        ]
        inputs = [_Input(text, add_special_tokens=False) for text in texts]
        return self._run(inputs, sampling_params, use_tqdm, None)

    def _read(self, prompt: Prompt) -> _Input:
        fields: Mapping[str, Any] = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        if unknown := fields.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            raise InvalidRequest(f"prompt: {min(unknown)!r} is not supported.", "prompt")
        content: Any = fields.get("prompt_token_ids", fields.get("prompt"))
        return _Input(content, fields.get("cache_salt"))

    def _run(
        self,
        inputs: list[_Input],
        params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool,
        priorities: Sequence[int] | None,
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        groups = [
            # `replace` checks the parameters again, since the caller may have changed them.
            self._lower(given, dataclasses.replace(own), rank)
            for given, own, rank in zip(
                inputs,
                _one_each("sampling_params", params, len(inputs)),
                _one_each("priority", 0 if priorities is None else priorities, len(inputs)),
                strict=True,
            )
        ]
        decoders = {decoder.request.id: decoder for group in groups for decoder in group}
        for decoder in decoders.values():
            self._engine.limits.check(decoder.request)
        matchers = {key: self._matcher(decoder.request) for key, decoder in decoders.items()}
        abandoned = threading.Event()
        try:
            replies = self._thread.submit(
                self._decode, decoders, matchers, use_tqdm, abandoned
            ).result()
        finally:
            abandoned.set()
        return [
            _request_output(given, group, [replies[decoder.request.id] for decoder in group])
            for given, group in zip(inputs, groups, strict=True)
        ]

    def _lower(self, given: _Input, params: SamplingParams, priority: int) -> list[ChoiceDecoder]:
        longest = self._engine.limits.max_model_len
        tokens = self._text.encode_within(given.content, given.add_special_tokens, params, longest)
        return self._text.lower([tokens], params, priority=priority, cache_salt=given.cache_salt)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._text.vocabulary(self._engine.limits.vocab_size))

    def _matcher(self, request: Request) -> Matcher | None:
        if request.grammar is None:
            return None
        return self._compiler.matcher(self._compiler.compile(request.grammar).result(), request)

    def _decode(
        self,
        decoders: dict[int, ChoiceDecoder],
        matchers: dict[int, Matcher | None],
        use_tqdm: bool,
        abandoned: threading.Event,
    ) -> dict[int, Delta]:
        engine = self._engine
        replies = {request_id: Delta(decoder.index) for request_id, decoder in decoders.items()}
        for request_id, decoder in decoders.items():
            engine.add(decoder.request, matchers[request_id])
        with tqdm(total=len(decoders), desc="Generating", unit="seq", disable=not use_tqdm) as bar:
            while engine.busy and not abandoned.is_set():
                for token in engine.step() or ():
                    if (decoder := decoders[token.request_id]).finished:
                        continue  # on a stop string, within a draft
                    replies[token.request_id].merge(decoder.feed(token))
                    if decoder.finished:
                        engine.abort(token.request_id)
                        bar.update()
        for request_id in decoders:
            engine.abort(request_id)
        return replies


def _one_each(name: str, values: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(values, Sequence):
        return [values] * count
    if len(values) != count:
        raise InvalidRequest(f"{name}: there are {len(values)} for {count} prompts.", name)
    return values


def _request_output(
    given: _Input, decoders: list[ChoiceDecoder], replies: list[Delta]
) -> RequestOutput:
    first, prompt_logprobs = decoders[0], replies[0].prompt_logprobs
    scored = first.request.params.logprobs is not None
    return RequestOutput(
        request_id=str(first.request.id),
        prompt=given.content if isinstance(given.content, str) else None,
        prompt_token_ids=first.request.prompt.tolist(),
        prompt_logprobs=None if prompt_logprobs is None else [None, *map(_by_id, prompt_logprobs)],
        outputs=[
            CompletionOutput(
                reply.index,
                reply.text,
                reply.token_ids,
                sum(entry.chosen.logprob for entry in reply.logprobs) if scored else None,
                [_by_id(entry) for entry in reply.logprobs] if scored else None,
                reply.finish_reason,
                reply.stop_reason,
            )
            for reply in replies
        ],
        num_cached_tokens=first.cached_tokens,
    )


def _by_id(entry: TokenLogprob) -> dict[int, Logprob]:
    return {c.token_id: Logprob(c.logprob, c.rank, c.text) for c in entry.candidates}
