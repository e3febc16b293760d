"""Reading and writing the JSON bodies of HTTP messages."""

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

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


class Refusal(Response):
    """Sent at once, but ended only when the request's body has been read and thrown away.

    Hypercorn leaks a connection whose large body goes unread, and a client that is still sending
    when its connection closes never sees the reply.
    """

    def __init__(self, reply: Response) -> None:
        super().__init__(reply.body, reply.status_code, reply.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with anyio.move_on_after(_BODY_SECONDS):
            while (await receive()).get("more_body"):
                pass
        await send({"type": "http.response.body"})


class TooLarge(HTTPException):
    def __init__(self, limit: int, is_read: bool) -> None:
        super().__init__(413, f"The body is over the limit of {limit:,} bytes.")
        self.is_read = is_read


async def read_body(request: Request, limit: int = MAX_REQUEST_BYTES) -> bytearray:
    body, declared = bytearray(), request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise TooLarge(limit, is_read=False)
    with anyio.move_on_after(_BODY_SECONDS):
        while (message := await request.receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > limit:
                raise TooLarge(limit, is_read=not message.get("more_body"))
            if not message.get("more_body"):
                return body
        raise ClientDisconnect
    raise HTTPException(408, f"The body did not arrive within {_BODY_SECONDS:.0f} s.")
