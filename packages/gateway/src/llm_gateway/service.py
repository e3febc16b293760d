"""What every transport asks of the gateway."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar

import anyio
import structlog

from llm_gateway.caller import Caller
from llm_gateway.dialects.anthropic import MessagesCall
from llm_gateway.dialects.base import Call, Json, ServedModel, naming
from llm_gateway.dialects.openai_chat import ChatCall
from llm_gateway.dialects.openai_completions import CompletionCall
from llm_gateway.dialects.openai_responses import ResponsesCall
from llm_gateway.fleet.fleet import Fleet
from llm_gateway.generation import Generation, generate
from llm_gateway.settings import ModelSettings
from llm_gateway.telemetry.metrics import Meters, Scrape
from llm_gateway.telemetry.record import Record
from llm_proto.traces import Tracer

log = structlog.get_logger()
T = TypeVar("T")

DIALECTS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
}
MAX_REQUEST_BYTES = 8 * 2**20
_INLINE_BYTES = 4096  # a larger request is parsed and tokenized off the event loop
_LOGGED_TOKENS = 4096


class Service:
    def __init__(
        self, model: ServedModel, settings: ModelSettings, meters: Meters, tracer: Tracer
    ) -> None:
        self.fleet = Fleet()
        self.model = model
        self._settings = settings
        self._meters = meters
        self._tracer = tracer
        self._created = int(time.time())
        self._threads = anyio.CapacityLimiter(4)
        self._scraper = anyio.CapacityLimiter(1)

    async def parse(self, size: int, work: Callable[[ServedModel], T]) -> T:
        """Does the work on a request of `size` bytes."""
        model = replace(self.model, max_model_len=self.fleet.choose().limits.max_model_len)
        if size <= _INLINE_BYTES:
            return work(model)
        return await anyio.to_thread.run_sync(work, model, limiter=self._threads)

    @asynccontextmanager
    async def generate(
        self, caller: Caller, size: int, make: Callable[[ServedModel], Call]
    ) -> AsyncIterator[tuple[Call, Generation]]:
        """Parses a request of `size` bytes, and enters once a worker has accepted it."""
        with Record(caller, self._tracer, self._meters) as record:
            record.bounds = bounds = caller.bounds(self._settings.bounds)
            record.call = call = await self.parse(size, make)
            if self._settings.enable_log_requests:
                prompt = call.choices[0].request.prompt[:_LOGGED_TOKENS].tolist()
                log.info("prompt", text=self.model.text.tokenizer.decode(prompt))
            with naming(call.names):
                async with generate(
                    self.fleet,
                    self._meters,
                    call.choices,
                    caller.arrived,
                    bounds,
                    record.span.context,
                ) as record.generation:
                    yield call, record.generation

    async def metrics(self) -> bytes:
        scrape = Scrape([(self._meters, [link.report for link in self.fleet.links])])
        return await anyio.to_thread.run_sync(scrape.text, limiter=self._scraper)

    def card(self, name: str) -> Json:
        self.model.check_name(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "throughline",
            "root": self.model.root,
            "parent": None,
            "max_model_len": self.fleet.choose().limits.max_model_len,
        }
