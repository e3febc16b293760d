"""Writes a stream's chunks straight to its socket.

The layers of Starlette, hypercorn and h11 cost more for each write than all else that a token
needs. In a chunked HTTP/1.1 body they keep no state, so they can be passed by.
"""

import asyncio
from typing import Any

from starlette.types import Scope, Send

_KEY = "throughline.transport"


def offer(scope: Scope, send: Send) -> None:
    """Call it with hypercorn's own `send`, whose owners lead to the connection."""
    if scope["type"] == "http" and scope["http_version"] == "1.1":
        stream: Any = getattr(send, "__self__", None)
        scope[_KEY] = stream.send.__self__.send.__self__.writer.transport


def write(scope: Scope, body: bytes) -> bool:
    """False if it must be sent the usual way, which can wait for a client that is behind."""
    transport: asyncio.Transport | None = scope.get(_KEY)
    if transport is None or transport.is_closing() or transport.get_write_buffer_size():
        return False
    transport.write(b"%x\r\n%s\r\n" % (len(body), body))
    return True
