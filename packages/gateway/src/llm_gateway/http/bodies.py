"""Reading and writing the JSON bodies of HTTP messages."""

from contextlib import suppress

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from llm_gateway.dialects.base import Call, Json
from llm_gateway.service import DIALECTS, MAX_REQUEST_BYTES
from llm_proto.errors import InvalidRequest

_BODY_SECONDS = 60.0


def encode_json(value: Json) -> bytes:
    data = msgspec.json.encode(value)
    if not data.isascii():  # some clients split lines at these
        for char in "\x85\u2028\u2029":
            data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return data


def decode_json(body: bytes | bytearray) -> Json:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"The body is not a valid JSON object: {error}.") from None


def json_response(value: Json, status: int = 200) -> Response:
    return Response(encode_json(value), status, media_type="application/json")


def error_response(path: str, status: int, body: Json) -> Response:
    """In the form of the path's dialect."""
    dialect = DIALECTS.get(path.removesuffix("/count_tokens"), Call)
    return json_response(dialect.error(status, body), status)


async def drain(request: Request) -> None:
    """Call it before a refusal: hypercorn leaks a connection whose large body goes unread."""
    with anyio.move_on_after(_BODY_SECONDS), suppress(ClientDisconnect):
        async for _ in request.stream():
            pass


async def read_body(request: Request) -> bytearray:
    """What goes beyond the limit is read too, but not kept, so that the refusal gets through."""
    body, size = bytearray(), 0
    with anyio.move_on_after(_BODY_SECONDS) as deadline:
        async for chunk in request.stream():
            size += len(chunk)
            if size <= MAX_REQUEST_BYTES:
                body += chunk
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_REQUEST_BYTES:,} bytes.")
    if deadline.cancelled_caught:
        raise HTTPException(408, f"The body did not arrive within {_BODY_SECONDS:.0f} s.")
    return body
