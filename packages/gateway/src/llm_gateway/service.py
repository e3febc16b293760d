"""What every transport asks of the gateway."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar

import anyio

from llm_gateway.dialects.anthropic import MessagesCall
from llm_gateway.dialects.base import Call, Json, ServedModel, naming
from llm_gateway.dialects.openai_chat import ChatCall
from llm_gateway.dialects.openai_completions import CompletionCall
from llm_gateway.dialects.openai_responses import ResponsesCall
from llm_gateway.fleet.fleet import Fleet
from llm_gateway.generation import Generation, generate

T = TypeVar("T")

DIALECTS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
}
MAX_REQUEST_BYTES = 8 * 2**20
_INLINE_BYTES = 4096  # a larger request is parsed and tokenized off the event loop


class Service:
    def __init__(self, model: ServedModel) -> None:
        self.fleet = Fleet()
        self.model = model
        self._created = int(time.time())
        self._threads = anyio.CapacityLimiter(4)

    async def parse(self, size: int, work: Callable[[ServedModel], T]) -> T:
        """Does the work on a request of `size` bytes."""
        model = replace(self.model, max_model_len=self.fleet.choose().limits.max_model_len)
        if size <= _INLINE_BYTES:
            return work(model)
        return await anyio.to_thread.run_sync(work, model, limiter=self._threads)

    @asynccontextmanager
    async def generate(self, call: Call) -> AsyncIterator[Generation]:
        with naming(call.names):
            async with generate(self.fleet, call.choices) as generation:
                yield generation

    async def answer(self, call: Call) -> Json:
        async with self.generate(call) as generation:
            return call.whole(await generation.whole(), generation)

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
