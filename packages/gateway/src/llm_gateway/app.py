"""The HTTP routes."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio
import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from llm_gateway.dialects.base import Dialect, Json, ServedModel, UnknownModel
from llm_gateway.dialects.openai import error_json
from llm_gateway.dialects.openai_chat import ChatCall
from llm_gateway.dialects.openai_completions import CompletionCall
from llm_gateway.exchange import Exchange, failure, json_response
from llm_gateway.fleet.fleet import Fleet
from llm_proto.errors import InvalidRequest, Unavailable

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
}
MAX_BODY_BYTES = 8 * 2**20
_BODY_SECONDS = 60.0
_INLINE_BYTES = 4096  # a larger request is tokenized off the event loop


class Api:
    def __init__(self, model: ServedModel, fleet: Fleet) -> None:
        self._model = model
        self._fleet = fleet
        self._created = int(time.time())
        self._tokenizers = anyio.CapacityLimiter(4)

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            *(
                Route(path, partial(self._generate, dialect), methods=["POST"])
                for path, dialect in DIALECTS.items()
            ),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(_EXPECTED, _refuse))

    async def _health(self, request: Request) -> Response:
        self._fleet.choose()
        return Response()

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._model.names))})

    async def _one_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        self._model.check_name(name)
        return json_response(self._card(name))

    def _card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "throughline",
            "root": self._model.root,
            "parent": None,
            "max_model_len": self._fleet.choose().limits.max_model_len,
        }

    async def _generate(self, dialect: Dialect, request: Request) -> Response:
        body = await _read_body(request)
        model = replace(self._model, max_model_len=self._fleet.choose().limits.max_model_len)

        def parse() -> Exchange:
            return Exchange(dialect(_decode(body), model), self._fleet)

        if len(body) <= _INLINE_BYTES:
            return parse()
        return await anyio.to_thread.run_sync(parse, limiter=self._tokenizers)


_EXPECTED = (HTTPException, ClientDisconnect, InvalidRequest, UnknownModel, Unavailable, Exception)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if not isinstance(error, HTTPException):
        status, body = failure(error)
        return json_response(body, status)
    message = error.detail
    if error.status_code in (404, 405):
        message = f"There is no route {request.method} {request.url.path}."
        await _drain(request)  # hypercorn leaks a connection whose large body goes unread
    response = json_response(error_json(message, error.status_code), error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _drain(request: Request) -> None:
    with anyio.move_on_after(_BODY_SECONDS), suppress(ClientDisconnect):
        async for _ in request.stream():
            pass


async def _read_body(request: Request) -> bytearray:
    """What goes beyond the limit is read too, but not kept, so that the refusal gets through."""
    body, size = bytearray(), 0
    with anyio.move_on_after(_BODY_SECONDS) as deadline:
        async for chunk in request.stream():
            size += len(chunk)
            if size <= MAX_BODY_BYTES:
                body += chunk
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    if deadline.cancelled_caught:
        raise HTTPException(408, f"The body did not arrive within {_BODY_SECONDS:.0f} s.")
    return body


def _decode(body: bytearray) -> Json:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"The body is not a valid JSON object: {error}.") from None
