"""Connections, deadlines, retries and trace headers."""

import asyncio
import importlib
import random
import ssl
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from grpclib.client import Channel
from grpclib.const import Cardinality
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import StreamTerminatedError

from llm_client._errors import DeadlineExceeded, RateLimited, Unavailable, translate
from llm_client._grpclib_internals import CONFIGURATION

_CALLS_PER_CONNECTION = 90  # HTTP/2 servers take 100, and more would wait or fail
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_LONGEST_WAIT = 60.0  # for a key's limit; a longer one is the caller's to decide


class _Raw(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class Transport:
    """Sends encoded calls over a pool of connections that grows with their number."""

    def __init__(
        self, address: str, api_key: str, tls: bool | ssl.SSLContext, max_retries: int
    ) -> None:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
            raise ValueError(f"{address!r} is not HOST:PORT, as in 127.0.0.1:50051.")
        if not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("The API key has a character that is not printable ASCII.")
        if tls is True:
            tls = ssl.create_default_context()
        if tls:
            tls.set_alpn_protocols(["h2"])
        self._address, self._host, self._port, self._tls = address, host.strip("[]"), int(port), tls
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._max_retries = max_retries
        self._calls: dict[Channel, int] = {}
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for channel in self._calls:
            channel.close()

    async def call(
        self, method: str, request: bytes, headers: dict[str, str], seconds: float | None
    ) -> AsyncGenerator[bytes, None]:
        """Yield a call's replies. It tries again only while none has come; closing it cancels."""
        now, started = asyncio.get_running_loop().time, False
        deadline = None if seconds is None else now() + seconds
        for attempt in range(self._max_retries + 1):
            if self._closed:
                raise RuntimeError("The client is closed.")
            try:
                async with aclosing(self._attempt(method, request, headers, deadline)) as replies:
                    async for reply in replies:
                        started = True
                        yield reply
                return
            except Unavailable as error:
                wait = error.retry_after if isinstance(error, RateLimited) else 0.0
                pause = min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.5, 1)
                pause += wait
                too_late = wait > _LONGEST_WAIT or (
                    deadline is not None and now() + pause > deadline
                )
                if started or too_late or self._closed or attempt == self._max_retries:
                    raise
            await asyncio.sleep(pause)

    async def _attempt(
        self, method: str, request: bytes, headers: dict[str, str], deadline: float | None
    ) -> AsyncGenerator[bytes, None]:
        """Make the call once. The deadline covers only the waits here, never the caller's code."""
        channel = self._free_channel()
        stream = channel.request(
            f"/llm.gateway.v1.Gateway/{method}",
            Cardinality.UNARY_STREAM,
            bytes,
            bytes,
            metadata=self._headers | headers | _trace_headers(),
        )
        self._calls[channel] += 1
        try:
            async with stream:
                async with asyncio.timeout_at(deadline) as timer:
                    await stream.send_request()
                    # A refusal may come before it is all sent.
                    with suppress(StreamTerminatedError):
                        await stream.send_message(request, end=True)
                while True:
                    async with asyncio.timeout_at(deadline) as timer:
                        if (reply := await stream.recv_message()) is None:
                            await stream.recv_trailing_metadata()
                            return
                    yield reply
        except Exception as error:
            if timer.expired():
                raise DeadlineExceeded("The call did not end within its timeout.") from None
            raise translate(error, stream.trailing_metadata, self._address) from error
        finally:
            self._calls[channel] -= 1

    def _free_channel(self) -> Channel:
        for channel, calls in self._calls.items():
            if calls < _CALLS_PER_CONNECTION:
                return channel
        channel = Channel(
            self._host, self._port, ssl=self._tls or None, codec=_Raw(), config=CONFIGURATION
        )
        self._calls[channel] = 0
        return channel


def _trace_headers() -> dict[str, str]:
    """Return the current span's headers, if the program uses OpenTelemetry."""
    headers: dict[str, str] = {}
    if "opentelemetry.context" in sys.modules:
        importlib.import_module("opentelemetry.propagate").inject(headers)
    return headers
