"""POST /v1/chat/completions. The other chat dialects are translated into its requests."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from llm_gateway.dialects.base import Json, ServedModel
from llm_gateway.dialects.openai import OpenAICall, Options, prompt_logprobs_json
from llm_gateway.generation import Generation
from llm_proto.errors import InvalidRequest
from llm_proto.fields import parse_fields
from llm_proto.sampling import LogprobCount, MaxTokens, SamplingParams
from llm_text import (
    CallDelta,
    Candidate,
    Delta,
    ImageSource,
    TextModel,
    TokenLogprob,
    Toolbox,
    find_images,
)
from llm_text.conversation import ROLES

# For the OpenAPI document. Messages and tools are checked as they are rendered.
_MESSAGE = {
    "type": "object",
    "properties": {
        "role": {"enum": list(ROLES)},
        "content": {"type": ["string", "array", "null"], "items": {"type": "object"}},
        "tool_calls": {"type": ["array", "null"], "items": {"type": "object"}},
        "tool_call_id": {"type": "string"},
    },
    "required": ["role"],
}
_FUNCTION = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "parameters": {"type": "object"}},
    "required": ["name"],
}
_TOOL = {"type": "object", "properties": {"function": _FUNCTION}, "required": ["function"]}


@dataclass(kw_only=True)
class Conversation:
    """The fields that decide the prompt."""

    messages: Annotated[list[Any], Meta(extra_json_schema={"items": _MESSAGE})]
    tools: Annotated[list[Any], Meta(extra_json_schema={"items": _TOOL})] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None

    @property
    def images(self) -> list[ImageSource]:
        return list(find_images(self.messages))

    def render(self, text: TextModel) -> tuple[str, Toolbox]:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message: it needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        if self.documents and "documents" not in (text.template or ""):
            raise InvalidRequest("documents: the chat template has no place for them.", "documents")
        tools = Toolbox.parse(self.tools, self.tool_choice, self.parallel_tool_calls)
        options: Json = {"documents": self.documents}
        if effort := self.reasoning_effort:
            options |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        prompt = text.render_chat(
            self.messages,
            self.add_generation_prompt is not False,
            options | (self.chat_template_kwargs or {}),
            tools=tools,
            continue_final_message=self.continue_final_message,
        )
        return prompt, tools


@dataclass(kw_only=True)
class ChatOptions(Options, Conversation):
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    include_reasoning: bool = True
    echo: bool = False


class ChatCall(OpenAICall):
    fields = (SamplingParams, ChatOptions)
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _prepare(self, body: Json, model: ServedModel) -> None:
        self.names["prompt"] = "messages"
        self._chat = options = parse_fields(ChatOptions, body)
        self._begin(body, options, model)
        if options.top_logprobs and not options.logprobs:
            raise InvalidRequest("top_logprobs: it needs logprobs to be true.", "top_logprobs")
        own: Json = {"logprobs": options.top_logprobs if options.logprobs else None}
        if options.max_completion_tokens:
            own["max_tokens"] = options.max_completion_tokens
            self.names["max_tokens"] = "max_completion_tokens"
        params = self._sampling_params(body, None, own)
        prompt, self._tools = options.render(model.text)
        if params.structured_outputs is None:
            self.names["structured_outputs"] = "tools"
        form = model.text.reply_form(prompt, self._tools)
        if body.get(name := "mm_processor_kwargs") and options.images:
            raise InvalidRequest(f"{name}: only the flag sets them.", name, "unsupported_parameter")
        tokens, images = model.text.encode_with_images(
            prompt, options.images, options.add_special_tokens, params, model.max_model_len
        )
        self._lower([tokens], params, form, images)

    def events(self, deltas: list[Delta], generation: Generation) -> list[Json]:
        starts = not self._started
        chunks = super().events(deltas, generation)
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

    def _content(self, delta: Delta, first: bool) -> Json:
        message: Json = {"content": delta.text}
        if first:
            message = {"role": "assistant", "content": self._echoed() + delta.text}
        if delta.reasoning and self._chat.include_reasoning:
            message["reasoning"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [_call(call, self.stream) for call in delta.calls]
            message["content"] = message["content"] or None
        logprobs = {"content": logprobs_json(delta.logprobs)} if self._chat.logprobs else None
        content: Json = {"delta" if self.stream else "message": message, "logprobs": logprobs}
        if self._tools.only and delta.finish_reason == "tool_calls":
            content["finish_reason"] = "stop"  # as OpenAI has it, for a call that was named
        return content

    def _echoed(self) -> str:
        match self._chat.messages[-1]:
            case {"role": "assistant", "content": str(text)} if self._chat.echo:
                return text
        return ""


def _call(call: CallDelta, streamed: bool) -> Json:
    """Clients join all the strings that they get for one index, ids and names too."""
    index = {"index": call.index} if streamed else {}
    if call.name is None:
        return {**index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**index, "id": call.id, "type": "function", "function": function}


def logprobs_json(entries: list[TokenLogprob]) -> list[Json]:
    return [{**_candidate(e.chosen), "top_logprobs": list(map(_candidate, e.top))} for e in entries]


def _candidate(candidate: Candidate) -> Json:
    return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.data)}
