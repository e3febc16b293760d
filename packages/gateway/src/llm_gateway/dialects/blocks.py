"""What the dialects share whose reply is a list of blocks: reasoning, text and tool calls."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from llm_gateway.dialects.base import Call, Json, ServedModel, naming
from llm_gateway.dialects.openai_chat import ChatCall
from llm_gateway.generation import Generation
from llm_text import Delta, ImageSource, TokenLogprob

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str | None = None
    name: str | None = None
    text: str = ""  # of a call, its arguments
    logprobs: list[TokenLogprob] = field(default_factory=list)


class BlockCall(Call):
    """A chat request in another dialect. A whole reply is what its stream would have built."""

    named_events = True
    renamed: ClassVar[dict[str, str]]  # from the names of a chat request's fields

    def __init__(self, body: Json, model: ServedModel) -> None:
        with naming(self.renamed):
            chat = ChatCall(self.translate(body) | {"n": 1, "stream_options": None}, model)
        self.choices, self.stream = chat.choices, chat.stream
        self.names = self.renamed | {k: self.renamed.get(v, v) for k, v in chat.names.items()}
        self._body = body
        self._model_name = chat.model_name
        self._blocks: list[Block] = []
        self._last: Delta | None = None

    def events(self, deltas: list[Delta], generation: Generation) -> list[Json]:
        events = [] if self._last else list(self._start(generation))
        for delta in deltas:
            self._last = delta
            if delta.reasoning:
                events += self._add("reasoning", delta.reasoning)
            if delta.text:
                events += self._add("text", delta.text, delta.logprobs)
            for call in delta.calls:
                if call.name is not None:
                    events += self._next(Block("call", len(self._blocks), call.id, call.name))
                if call.arguments:
                    events += self._add("call", call.arguments)
        return events

    def last_events(self, generation: Generation) -> list[Json]:
        assert self._last is not None
        events = [] if self._blocks else list(self._next(Block("text", 0)))
        return [*events, *self._close(self._blocks[-1]), *self._end(self._last, generation)]

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        self.events(replies, generation)
        self.last_events(generation)
        return self._reply(replies[0], generation)

    def _add(
        self, kind: Kind, text: str, logprobs: list[TokenLogprob] | None = None
    ) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._next(Block(kind, len(self._blocks)))
        self._blocks[-1].text += text
        self._blocks[-1].logprobs += logprobs or []
        yield self._grow(self._blocks[-1], text, logprobs or [])

    def _next(self, block: Block) -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(block)
        yield from self._open(block)

    @classmethod
    @abstractmethod
    def translate(cls, body: Json) -> Json:
        """The chat request that means the same. Fields that it does not know pass through."""

    @abstractmethod
    def _start(self, generation: Generation) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str, logprobs: list[TokenLogprob]) -> Json: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, last: Delta, generation: Generation) -> Iterator[Json]: ...

    @abstractmethod
    def _reply(self, last: Delta, generation: Generation) -> Json: ...


def image_part(url: str, place: str) -> Json:
    """A chat message's part, whose errors name its place in the request as it was sent."""
    return {"type": "image", "image": ImageSource(url, place)}


def tool_call(call_id: object, name: object, arguments: object) -> Json:
    """As it stands in a chat request's history."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
