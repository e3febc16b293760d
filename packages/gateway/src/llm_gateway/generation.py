"""One API call's choices, from submission to the last event. It is the same for every dialect."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from llm_gateway.fleet.fleet import Fleet
from llm_gateway.fleet.link import Inbox, WorkerLink
from llm_proto.step import Finish
from llm_text import ChoiceDecoder, Delta

_NOT_FINITE = "The model produced scores that are not finite. Try --dtype float32."
_NO_WAY_ON = (
    "The request's constraints allow no next token, or are too slow to check; or the model's "
    "scores are not finite."
)


class GenerationFailed(Exception):
    """The model could not go on with an accepted request."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class Generation:
    """Iterating gives the deltas that have arrived since the last time, until all choices end."""

    def __init__(self, choices: Sequence[ChoiceDecoder], link: WorkerLink, inbox: Inbox) -> None:
        self._choices = choices
        self._link = link
        self._inbox = inbox
        self._open = {choice.request.id: choice for choice in choices}

    def usage(self, choices_per_prompt: int) -> Usage:
        firsts = self._choices[::choices_per_prompt]
        return Usage(
            sum(len(choice.request.prompt) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.output_tokens for choice in self._choices),
            sum(choice.reasoning_tokens for choice in self._choices),
        )

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[Delta]:
        if not self._open:
            raise StopAsyncIteration
        while not self._inbox.tokens:
            await self._inbox.wait()
        tokens, self._inbox.tokens = self._inbox.tokens, []
        deltas: list[Delta] = []
        for i, token in enumerate(tokens):
            if token.finish == Finish.ERROR and deltas:  # what came before it goes out first
                self._inbox.tokens = tokens[i:]
                break
            if choice := self._open.get(token.request_id):
                deltas.append(choice.feed(token))
                if deltas[-1].finish_reason == "error":
                    raise GenerationFailed(_NO_WAY_ON if choice.request.is_guided else _NOT_FINITE)
                if choice.finished:
                    del self._open[token.request_id]
                    self._link.abort([token.request_id])  # a worker knows nothing of stop strings
        return deltas

    async def whole(self) -> list[Delta]:
        """Each choice's deltas, merged."""
        replies = [Delta(choice.index) for choice in self._choices]
        async for deltas in self:
            for delta in deltas:
                replies[delta.index].merge(delta)
        return replies


@asynccontextmanager
async def generate(fleet: Fleet, choices: Sequence[ChoiceDecoder]) -> AsyncIterator[Generation]:
    """Enters once a worker has accepted every choice. Leaving, in any way, aborts what is left."""
    requests = [choice.request for choice in choices]
    link = fleet.choose()
    inbox = link.submit(requests)
    try:
        await inbox.until_accepted()
        yield Generation(choices, link, inbox)
    finally:
        link.abort(request.id for request in requests)
