"""One API call's choices, from submission to the last event. It is the same for every dialect."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace

from llm_gateway.fleet.fleet import Fleet
from llm_gateway.fleet.link import Inbox, WorkerLink
from llm_gateway.telemetry.metrics import Meters
from llm_gateway.telemetry.tally import Row
from llm_gateway.telemetry.timing import Timing, count_whole
from llm_proto.request import Bounds
from llm_proto.step import Finish
from llm_proto.traces import TraceContext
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

    def __init__(self, timings: Sequence[Timing], link: WorkerLink, inbox: Inbox, row: Row) -> None:
        self.timings = timings
        self.failure: Exception | None = None
        self._choices = [timing.choice for timing in timings]
        self._link = link
        self._inbox = inbox
        self._row = row
        self._open = {timing.choice.request.id: timing for timing in timings}

    @property
    def is_complete(self) -> bool:
        return not self._open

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
        try:
            while not self._inbox.tokens:
                await self._inbox.wait()
            return self._decode()
        except Exception as error:
            self.failure = error
            raise

    def _decode(self) -> list[Delta]:
        tokens, self._inbox.tokens = self._inbox.tokens, []
        deltas: list[Delta] = []
        for i, token in enumerate(tokens):
            if token.finish == Finish.ERROR and deltas:  # what came before it goes out first
                self._inbox.tokens = tokens[i:]
                break
            if timing := self._open.get(token.request_id):
                choice = timing.choice
                deltas.append(delta := choice.feed(token))
                if delta.finish_reason == "error":
                    raise GenerationFailed(_NO_WAY_ON if choice.request.is_guided else _NOT_FINITE)
                timing.token(self._row, token)
                if delta.finish_reason:
                    timing.finish(self._row, token, delta.finish_reason)
                    del self._open[token.request_id]
                    self._link.abort([token.request_id])  # a worker knows nothing of stop strings
        return deltas

    def close(self) -> None:
        if self.is_complete:
            count_whole(self._row, self.timings)
        for timing in self._open.values():
            timing.end(self._row, "abort" if self.failure is None else "error")

    async def whole(self) -> list[Delta]:
        """Each choice's deltas, merged."""
        replies = [Delta(choice.index) for choice in self._choices]
        async for deltas in self:
            for delta in deltas:
                replies[delta.index].merge(delta)
        return replies


@asynccontextmanager
async def generate(
    fleet: Fleet,
    meters: Meters,
    choices: Sequence[ChoiceDecoder],
    arrived: float,
    bounds: Bounds,
    trace: TraceContext,
) -> AsyncIterator[Generation]:
    """Enters once a worker has accepted every choice. Leaving, in any way, aborts what is left."""
    now = time.monotonic()
    left = bounds._replace(ttft=max(bounds.ttft - (now - arrived), 0))
    requests = [replace(choice.request, bounds=left) for choice in choices]
    link = fleet.choose()
    inbox = link.submit(requests, trace)
    timings = [Timing(choice, arrived, now) for choice in choices]
    try:
        await inbox.until_accepted()
        with closing(Generation(timings, link, inbox, meters.engine(link.engine))) as generation:
            yield generation
    finally:
        link.abort(request.id for request in requests)
