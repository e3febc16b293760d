"""What a transport needs of a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import structlog
from msgspec import Meta

from llm_gateway.generation import Generation
from llm_proto.adapters import Adapter
from llm_proto.errors import InvalidRequest
from llm_proto.hub.identity import ModelIdentity
from llm_proto.tasks import Task
from llm_text import ChoiceDecoder, Delta, TextModel

log = structlog.get_logger()

Json = dict[str, Any]

_TOKEN_ID = {"type": "integer", "minimum": 0}
_ITEM = {"anyOf": [_TOKEN_ID, {"type": "string"}, {"type": "array", "items": _TOKEN_ID}]}
# Text, token ids, or a list of either. Each prompt is checked as it is encoded.
Prompts = str | Annotated[list[Any], Meta(extra_json_schema={"items": _ITEM})]


class UnknownModel(Exception):
    """The request names a model that is not served here."""


@dataclass(frozen=True)
class ServedModel:
    names: Sequence[str]
    root: str  # the hub name or folder
    text: TextModel
    identity: ModelIdentity
    text_digest: bytes = b""  # the gateway's part of replies' system_fingerprint
    max_model_len: int = 0  # known once a worker is connected
    adapter: Adapter | None = None  # the one that a request names
    max_length: int = 0  # of a sequence: the context, or the KV pool if that is less
    unused_hints: set[str] = field(default_factory=set)  # those that have been logged

    def note_unused(self, hints: Iterable[str]) -> None:
        """Logs each once. The names are the dialects' own, so there are few."""
        for name in sorted(set(hints) - self.unused_hints):
            self.unused_hints.add(name)
            log.info("a hint has no effect on this model", field=name, model=self.names[0])


class ApiRequest(ABC):
    """One request, parsed, with the means to write its reply.

    Making one raises `InvalidRequest`. It may tokenize, and so may be done on another thread.
    """

    fields: ClassVar[tuple[type, ...]]  # the dataclasses that describe its body
    named_events: ClassVar[bool] = False  # each event is named for its type, and none says [DONE]
    task: ClassVar[Task] = "generate"  # that a model must be served for
    summary: ClassVar[str] = "Generate a reply, whole or as server-sent events."
    operation: ClassVar[str] = "chat"  # as traces name it
    choices: list[ChoiceDecoder]
    choices_per_prompt: int = 1
    stream: bool
    names: dict[str, str]  # what this request calls the fields that errors name

    @abstractmethod
    def __init__(self, body: Json, model: ServedModel) -> None: ...

    def events(self, deltas: list[Delta], generation: Generation) -> list[Json]:
        """The stream's events for these deltas, in a dialect that can stream."""
        raise NotImplementedError

    def last_events(self, generation: Generation) -> list[Json]:
        """The stream's events after every choice has ended."""
        raise NotImplementedError

    def failure_events(self, status: int, body: Json, generation: Generation) -> list[Json]:
        """The stream's last events if it fails, given OpenAI's form of the error."""
        return [self.error(status, body)]

    @abstractmethod
    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        """The reply to a request that is not streamed."""

    @classmethod
    def error(cls, status: int, body: Json) -> Json:
        """An error as a reply or as an event, given OpenAI's form of it."""
        return body


def each_prompt(given: Prompts) -> list[Any]:
    is_list = isinstance(given, list) and given and isinstance(given[0], str | list)
    return list(given) if is_list else [given]


@contextmanager
def naming(names: dict[str, str]) -> Iterator[None]:
    """Gives the fields in errors the names that the request used."""
    try:
        yield
    except InvalidRequest as error:
        raise error.renamed(names[error.field]) if error.field in names else error from None
