"""What the HTTP layer needs of a dialect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from llm_gateway.generation import Generation
from llm_proto.request import Tokens
from llm_text import ChoiceDecoder, Delta, TextModel

Json = dict[str, Any]


class UnknownModel(Exception):
    """The request names a model that is not served here."""


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    root: str  # the hub name or folder
    text: TextModel
    max_model_len: int = 0  # known once a worker is connected

    def encode(self, prompt: Any, add_special_tokens: bool) -> Tokens:
        self.text.refuse_if_far_too_long(prompt, self.max_model_len)
        return self.text.encode(prompt, add_special_tokens)

    def check_name(self, name: str) -> None:
        if name not in self.names:
            raise UnknownModel(f"model: {name[:200]!r} is not served here. Use {self.names[0]!r}.")


class Call(Protocol):
    """One request, parsed, with the means to write its reply."""

    choices: list[ChoiceDecoder]
    stream: bool

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        """The stream's events for these deltas."""

    def last_chunks(self, generation: Generation) -> list[Json]:
        """The stream's events after every choice has ended."""

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        """The reply to a request that is not streamed."""

    def field_name(self, field: str) -> str:
        """What this request calls a field of `Request` or `SamplingParams`."""


# Raises `InvalidRequest` or `UnknownModel`. It may tokenize, so it may run on another thread.
Dialect = Callable[[Json, ServedModel], Call]
