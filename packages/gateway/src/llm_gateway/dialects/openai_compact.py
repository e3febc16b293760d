"""OpenAI's POST /v1/responses/compact."""

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.openai_responses import ResponsesRequest
from llm_gateway.dialects.responses.compaction import TRIGGER, retained
from llm_gateway.dialects.responses.history import Exchange, History, in_full
from llm_gateway.dialects.responses.translation import InputOptions, PromptOptions
from llm_gateway.generation.generation import Generation
from llm_gateway.models import ServedModel
from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import parse_fields
from llm_text import Delta

_KEPT = ("id", "created_at", "store", "system_fingerprint", "usage")
_USERS_SHARE = 8  # their last words take up to this part of the context


class CompactRequest(ResponsesRequest):
    """A response that ends with a compaction_trigger, whose reply is the input that goes on."""

    fields = (PromptOptions,)
    summary = "Have the model sum up a conversation, for the next request's input."

    def __init__(self, body: Json, model: ServedModel, history: History | None = None) -> None:
        items = [*parse_fields(InputOptions, body).items, {"type": TRIGGER}]
        super().__init__(body | {"input": items, "stream": False}, model, history)
        if len(self._translation.items) == 1:
            raise InvalidRequest("input: there is nothing to compact.", "input")
        self._retained = retained(
            self._translation.items,
            self._context // _USERS_SHARE,
            lambda text: len(model.text.tokenizer.encode(text)),
        )

    def _reply(self, last: Delta, generation: Generation) -> Json:
        response = super()._reply(last, generation)
        kept = [in_full(item, f"{self._key}{i}") for i, item in enumerate(self._retained, 1)]
        reply = {name: response[name] for name in _KEPT}
        reply |= {"object": "response.compaction", "output": kept + response["output"]}
        if self.exchange is not None:  # it begins a chain, and needs nothing that came before
            self.exchange = Exchange(History(self.exchange.history.tenant), [], reply)
        return reply
