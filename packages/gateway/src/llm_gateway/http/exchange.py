"""Answers one HTTP request with a generation, and owns that generation until the very end."""

from collections.abc import Iterable

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llm_gateway.dialects.base import Call, Json
from llm_gateway.errors import failure
from llm_gateway.generation import Generation
from llm_gateway.http import shortcut
from llm_gateway.http.bodies import encode_json, json_response
from llm_gateway.service import Service
from llm_gateway.stalls import Stalled, StallWatch

_SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """A response, not a handler with a generator: only so is a client's leaving always seen."""

    def __init__(self, call: Call, service: Service) -> None:
        super().__init__()
        self._call = call
        self._service = service
        self._watch = StallWatch()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_client)
            response = await self._run(scope, send)
            if response is not None:
                await response(scope, receive, send)
            tasks.cancel_scope.cancel()

    async def _run(self, scope: Scope, send: Send) -> Response | None:
        """Returns the response, unless it has streamed one."""
        call = self._call
        try:
            if not call.stream:
                return json_response(await self._service.answer(call))
            async with self._service.generate(call) as generation, self._watch.guarding():
                await self._stream(generation, scope, send)
                return None
        except Stalled:
            return None
        except Exception as error:
            status, body = failure(error)
            return json_response(call.error(status, body), status)

    async def _stream(self, generation: Generation, scope: Scope, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            with self._watch:
                await send({"type": "http.response.body", "body": body, "more_body": more})

        call = self._call
        await send({"type": "http.response.start", "status": 200, "headers": [*_SSE_HEADERS]})
        try:
            async for deltas in generation:
                # Whatever has piled up goes in one write.
                events = self._frame(call.events(deltas, generation)) if deltas else b""
                if events and not shortcut.write(scope, events):
                    await write(events)
            ending = self._frame(call.last_events(generation))
            ending += b"" if call.named_events else b"data: [DONE]\n\n"
        except Exception as error:  # clients take a stream that just ends for a success
            ending = self._frame([call.error(*failure(error))])
        await write(ending, more=False)

    def _frame(self, events: Iterable[Json]) -> bytes:
        if self._call.named_events:
            lines = b"event: %s\ndata: %s\n\n"
            return b"".join(
                [lines % (event["type"].encode(), encode_json(event)) for event in events]
            )
        return b"".join([b"data: %s\n\n" % encode_json(event) for event in events])
