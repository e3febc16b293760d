"""POST /v1/chat/completions"""

from dataclasses import dataclass
from typing import Any

from llm_gateway.dialects.base import Json, ServedModel
from llm_gateway.dialects.openai import OpenAICall, Options, prompt_logprobs_json
from llm_gateway.generation import Generation
from llm_proto.errors import InvalidRequest
from llm_proto.fields import parse_fields
from llm_proto.sampling import LogprobCount, MaxTokens
from llm_text import Candidate, Delta


@dataclass(kw_only=True)
class ChatOptions(Options):
    messages: list[Any]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    echo: bool = False


class ChatCall(OpenAICall):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Json, model: ServedModel) -> None:
        self._chat = options = parse_fields(ChatOptions, body)
        super().__init__(body, options, model)
        if options.top_logprobs and not options.logprobs:
            raise InvalidRequest("top_logprobs: it needs logprobs to be true.", "top_logprobs")
        if options.echo:
            raise InvalidRequest("echo: not supported in chat.", "echo", "unsupported_parameter")
        own: Json = {"logprobs": options.top_logprobs if options.logprobs else None}
        if options.max_completion_tokens:
            own["max_tokens"] = options.max_completion_tokens
        params = self._sampling_params(body, None, own)
        prompt = model.text.render_chat(
            options.messages, options.add_generation_prompt, options.chat_template_kwargs
        )
        self._lower([model.encode(prompt, options.add_special_tokens)], params)

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        starts = 0 not in self._started
        chunks = super().chunks(deltas)
        if starts and chunks and self._chat.return_token_ids:
            chunks[0]["prompt_token_ids"] = self.choices[0].request.prompt.tolist()
        return chunks

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        reply = super().whole(replies, generation)
        if replies[0].prompt_logprobs is not None:
            reply["prompt_logprobs"] = prompt_logprobs_json(replies[0].prompt_logprobs)
        if self._chat.return_token_ids:
            reply["prompt_token_ids"] = self.choices[0].request.prompt.tolist()
        return reply

    def field_name(self, field: str) -> str:
        if field == "max_tokens" and self._chat.max_completion_tokens:
            return "max_completion_tokens"
        return "messages" if field == "prompt" else field

    def _content(self, delta: Delta, first: bool) -> Json:
        message = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        logprobs = None
        if self._chat.logprobs:
            entries = [
                {**_candidate(entry.chosen), "top_logprobs": list(map(_candidate, entry.top))}
                for entry in delta.logprobs
            ]
            logprobs = {"content": entries}
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}


def _candidate(candidate: Candidate) -> Json:
    return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.data)}
