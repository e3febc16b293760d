"""The routes that only tokenize."""

from dataclasses import dataclass
from functools import partial

from llm_gateway.dialects.anthropic import MessagesRequest
from llm_gateway.dialects.base import Json, naming
from llm_gateway.dialects.openai_chat import Conversation
from llm_gateway.dialects.openai_responses import ResponsesRequest
from llm_gateway.dialects.places import relocating
from llm_gateway.dialects.responses.history import History
from llm_gateway.dialects.responses.translation import Translation
from llm_gateway.dialects.rules import FieldRules, refused
from llm_gateway.models import ServedModel
from llm_proto.errors import InvalidRequest
from llm_proto.sampling import SamplingParams, TokenId
from llm_proto.validation.fields import parse_fields

MAX_TOKENS = 2**18  # or twice the context
# The fields of vLLM and llama.cpp that are not built.
_RULES = FieldRules(
    {
        "add_special": refused(remedy="Use add_special_tokens."),
        "chat_template": refused(remedy="Start the server with --chat-template."),
        "content": refused(remedy="Use prompt."),
        "media_io_kwargs": refused({}),
        "mm_processor_kwargs": refused({}, remedy="Start the server with --mm-processor-kwargs."),
        "parse_special": refused(True),
        "with_pieces": refused(False, remedy="Use return_token_strs."),
    }
)


@dataclass(kw_only=True)
class TokenizeOptions:
    """A prompt to tokenize, in place of messages."""

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


@dataclass(kw_only=True)
class DetokenizeOptions:
    """The token ids to turn into text."""

    model: str = ""
    tokens: list[TokenId]


def tokenize(body: Json, model: ServedModel) -> Json:
    """The token ids of a prompt, or of messages in the chat template."""
    _RULES.check(body)
    options = parse_fields(TokenizeOptions, body)
    prompt, special, sources = options.prompt, options.add_special_tokens is not False, []
    if prompt is None:
        conversation = parse_fields(Conversation, body)
        rendered, special = conversation.render(model.text), conversation.add_special_tokens
        prompt, sources = rendered.prompt, list(rendered.sources)
    too_long = partial(_too_long, "messages" if options.prompt is None else "prompt")
    tokens, _ = model.text.encode_with_images(
        prompt, sources, special, SamplingParams(), _longest(model), too_long
    )
    ids = tokens.tolist()
    strings = list(map(model.text.tokenizer.token_name, ids)) if options.return_token_strs else None
    counts = {"count": len(ids), "max_model_len": model.max_model_len}
    return {**counts, "tokens": ids, "token_strs": strings}


def detokenize(body: Json, model: ServedModel) -> Json:
    """The text of token ids."""
    options, tokenizer = parse_fields(DetokenizeOptions, body), model.text.tokenizer
    if len(options.tokens) > _longest(model):
        raise _too_long("tokens", f"{len(options.tokens):,}", _longest(model))
    if options.tokens and tokenizer.token_name(highest := max(options.tokens)) is None:
        raise InvalidRequest(f"tokens: token id {highest} is outside the vocabulary.", "tokens")
    return {"prompt": tokenizer.decode(options.tokens)}


def count_tokens(body: Json, model: ServedModel) -> Json:
    """The length of the prompt that a request to /v1/messages would have."""
    MessagesRequest.rules.check(body)
    return {"input_tokens": _count(MessagesRequest.translate(body), model)}


def input_tokens(body: Json, model: ServedModel, history: History | None = None) -> Json:
    """The length of the prompt that a request to /v1/responses would have."""
    if body.get("truncation") == "auto" or body.get("truncate_prompt_tokens") is not None:
        count = len(ResponsesRequest(body, model, history).choices[0].request.input_ids)
    else:  # so that one over the context is counted too
        ResponsesRequest.rules.check(body)
        with naming(ResponsesRequest.renamed):
            count = _count(Translation(body, history).chat, model)
    return {"object": "response.input_tokens", "input_tokens": count}


def tokenizer_info(model: ServedModel) -> Json:
    tokenizer = model.text.tokenizer
    config = {k: v for k, v in tokenizer.config.items() if not k.endswith(("_file", "_path"))}
    return config | tokenizer.named_tokens | {"chat_template": model.text.template}


def _count(chat: Json, model: ServedModel) -> int:
    with relocating(chat):
        return int(tokenize(chat | {"prompt": None}, model)["count"])


def _longest(model: ServedModel) -> int:
    return max(MAX_TOKENS, 2 * model.max_model_len)


def _too_long(field: str, length: str, most: int) -> InvalidRequest:
    return InvalidRequest(f"{field}: there are {length} tokens, and the limit is {most:,}.", field)
