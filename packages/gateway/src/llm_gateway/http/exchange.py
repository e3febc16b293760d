"""Answers one HTTP request with a generation, and owns that generation until the very end."""

from collections.abc import Iterable

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llm_gateway.caller import Caller
from llm_gateway.dialects.base import Call, Json
from llm_gateway.errors import failure, retry_after
from llm_gateway.generation import Generation
from llm_gateway.http.bodies import decode_json, encode_json, json_response
from llm_gateway.http.connection import Client
from llm_gateway.service import Service
from llm_gateway.stalls import Stalled

_SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """A response, not a handler with a generator: only so is a client's leaving always seen."""

    def __init__(
        self, dialect: type[Call], body: bytearray, caller: Caller, service: Service
    ) -> None:
        super().__init__()
        self._dialect = dialect
        self._request = body
        self._caller = caller
        self._id = (b"x-request-id", caller.request_id.encode())
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_client)
            response = await self._run(Client.of(scope), send)
            if response is not None:
                response.raw_headers.append(self._id)
                await response(scope, receive, send)
            tasks.cancel_scope.cancel()

    async def _run(self, client: Client, send: Send) -> Response | None:
        """Returns the response, unless it has streamed one."""
        generating = self._service.generate(
            self._caller, len(self._request), self._read, self._dialect
        )
        try:
            async with generating as (call, generation):
                if not call.stream:
                    return json_response(await self._service.whole(call, generation))
                await self._stream(call, generation, client, send)
                return None
        except Stalled:
            return None
        except Exception as error:
            status, body = failure(error)
            response = json_response(self._dialect.error(status, body), status)
            response.headers.update(retry_after(error))
            return response

    def _read(self) -> Json:
        body, self._request = self._request, bytearray()  # a stream should not hold on to it
        return decode_json(body)

    async def _stream(self, call: Call, generation: Generation, client: Client, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})
            if client.has_stalled:
                raise Stalled

        headers = [*_SSE_HEADERS, self._id]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for deltas in generation:
                # Whatever has piled up goes in one write.
                events = self._frame(call.events(deltas, generation)) if deltas else b""
                if events and not client.write(events):
                    await write(events)
            ending = self._frame(call.last_events(generation))
            ending += b"" if call.named_events else b"data: [DONE]\n\n"
        except Stalled:
            raise
        except Exception as error:  # clients take a stream that just ends for a success
            generation.failure = error
            ending = self._frame([call.error(*failure(error))])
        await write(ending, more=False)

    def _frame(self, events: Iterable[Json]) -> bytes:
        if self._dialect.named_events:
            lines = b"event: %s\ndata: %s\n\n"
            return b"".join(
                [lines % (event["type"].encode(), encode_json(event)) for event in events]
            )
        return b"".join([b"data: %s\n\n" % encode_json(event) for event in events])
