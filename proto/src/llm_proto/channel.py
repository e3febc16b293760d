"""How gRPC connections and servers are set up, with the checks that grpclib lacks."""

import asyncio
import dataclasses
import ssl
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.config import Configuration
from grpclib.const import Handler
from grpclib.protocol import H2Protocol
from grpclib.server import Server, Stream

from llm_proto.addresses import Address
from llm_proto.codec import Codec, Damaged

T = TypeVar("T")

CONNECT_ROUTE = "/llm.worker.v1.Worker/Connect"
HEARTBEAT_SECONDS = 0.5
WORKER_MESSAGE_BYTES = 2**28  # the most that a worker takes from a gateway
_REQUEST_SECONDS = 60.0  # for the one message of a call that is not a stream of them

# Keepalive needs all five options, or it never fires.
CONFIGURATION = Configuration(
    _keepalive_time=10.0,
    _keepalive_timeout=20.0,
    _keepalive_permit_without_calls=True,
    _http2_max_pings_without_data=0,
    _http2_min_sent_ping_interval_without_data=5.0,
    # Far above a stream's window, so that one unread stream cannot stall the connection.
    http2_connection_window_size=2**30,
    http2_stream_window_size=2**22,
)


def connect(
    address: Address, tls: ssl.SSLContext | None = None, name: str | None = None
) -> Channel:
    """`name` is the one that the server's certificate must have."""
    config = dataclasses.replace(CONFIGURATION, ssl_target_name_override=name)
    return Channel(*address, ssl=tls, config=config, codec=Codec())


async def receive(read: Callable[[], Awaitable[T]]) -> T:
    """Calls a stream's `recv_message`. Whatever is wrong with the bytes, it raises `Damaged`."""
    try:
        return await read()
    except NotImplementedError:
        raise Damaged("it is compressed") from None
    except AssertionError:
        raise Damaged("it is shorter than its stated length") from None


def cause_of(error: Exception) -> str:
    """Words for any of the ways in which a call fails."""
    if isinstance(error, Damaged):
        return f"it sent a damaged message: {error}"
    if isinstance(error, TimeoutError) and not str(error):
        return "it took too long"
    return (error.message if isinstance(error, GRPCError) else str(error)) or repr(error)


class GuardedServer(Server):
    """A message that is too large, damaged or missing ends its call with a status that says so.

    So does a `Damaged` that a handler raises.
    """

    def __init__(self, services: Iterable[Any], most_bytes: int) -> None:
        self._most_bytes = most_bytes
        super().__init__(list(services), codec=Codec(), config=CONFIGURATION)
        for route, handler in self._mapping.items():
            self._mapping[route] = handler._replace(func=partial(self._call, handler))
        self._h2_config.header_encoding = "latin-1"  # a byte beyond ASCII would end the connection

    def _protocol_factory(self) -> H2Protocol:
        """No service reads binary metadata, and grpclib never answers a call whose is damaged."""
        protocol: Any = super()._protocol_factory()
        accept = protocol.handler.accept
        protocol.handler.accept = lambda stream, headers, release: accept(
            stream, [header for header in headers if not header[0].endswith("-bin")], release
        )
        return protocol  # type: ignore[no-any-return]

    async def _call(self, handler: Handler, stream: Any) -> None:
        limit_size(stream, self._most_bytes)
        read = receive if handler.cardinality.client_streaming else _receive_request
        stream.recv_message = partial(read, stream.recv_message)
        try:
            await handler.func(stream)
        except Damaged as error:
            raise GRPCError(Status.INVALID_ARGUMENT, f"The message is damaged: {error}.") from None


def limit_size(stream: Stream[Any, Any], most_bytes: int) -> None:
    """In place of any earlier limit. grpclib asks for a whole message, so this sees its size."""
    inner: Any = stream._stream

    async def read(size: int) -> Any:
        if size > most_bytes:
            message = f"The message is over the limit of {most_bytes:,} bytes."
            raise GRPCError(Status.RESOURCE_EXHAUSTED, message)
        return await inner.buffer.read(size)

    inner.recv_data = read


async def _receive_request(read: Callable[[], Awaitable[T | None]]) -> T:
    try:
        async with asyncio.timeout(_REQUEST_SECONDS):
            request = await receive(read)
    except TimeoutError:
        raise Damaged(f"it has not arrived within {_REQUEST_SECONDS:.0f} s") from None
    if request is None:
        raise Damaged("it is missing")
    return request
