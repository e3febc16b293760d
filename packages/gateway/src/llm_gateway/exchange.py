"""Answers one HTTP request with a generation, and owns that generation until the very end."""

from collections.abc import Iterable

import anyio
import msgspec
import structlog
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llm_gateway.dialects.base import Call, Json
from llm_gateway.dialects.openai import describe_error, error_json
from llm_gateway.fleet.fleet import Fleet
from llm_gateway.generation import Generation, generate
from llm_proto.errors import InvalidRequest

log = structlog.get_logger()

WRITE_SECONDS = 60.0  # a client that reads nothing for this long is dropped
_SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def encode_json(value: Json) -> bytes:
    data = msgspec.json.encode(value)
    if not data.isascii():  # some clients split lines at these
        for char in "\x85\u2028\u2029":
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return data


def json_response(value: Json, status: int = 200) -> Response:
    return Response(encode_json(value), status, media_type="application/json")


def failure(error: Exception) -> tuple[int, Json]:
    if described := describe_error(error):
        return described
    log.error("request failed", exc_info=error)
    return 500, error_json("The gateway failed; its log has the cause.", 500)


class Exchange(Response):
    """A response, not a handler with a generator: only so is a client's leaving always seen."""

    def __init__(self, call: Call, fleet: Fleet) -> None:
        super().__init__()
        self._call = call
        self._fleet = fleet

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_client)
            response = await self._run(send)
            if response is not None:
                await response(scope, receive, send)
            tasks.cancel_scope.cancel()

    async def _run(self, send: Send) -> Response | None:
        """Returns the response, unless it has streamed one."""
        call = self._call
        try:
            async with generate(self._fleet, call.choices) as generation:
                if call.stream:
                    await self._stream(generation, send)
                    return None
                return json_response(call.whole(await generation.whole(), generation))
        except Exception as error:
            if isinstance(error, InvalidRequest) and error.field:
                error = error.renamed(call.field_name(error.field))
            status, body = failure(error)
            return json_response(body, status)

    async def _stream(self, generation: Generation, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> bool:
            with anyio.move_on_after(WRITE_SECONDS):
                await send({"type": "http.response.body", "body": body, "more_body": more})
                return True
            log.warning("dropping a client that has stopped reading")
            return False

        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        try:
            async for deltas in generation:
                # Whatever has piled up goes in one write.
                if deltas and not await write(_events(self._call.chunks(deltas))):
                    return
            ending = _events(self._call.last_chunks(generation)) + b"data: [DONE]\n\n"
        except Exception as error:  # clients take a stream that just ends for a success
            ending = _events([failure(error)[1]])
        await write(ending, more=False)


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % encode_json(chunk) for chunk in chunks)
