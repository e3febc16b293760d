"""How gRPC connections and servers are set up, with the checks that grpclib lacks."""

import asyncio
import dataclasses
import os
import ssl
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.config import Configuration
from grpclib.const import Handler
from grpclib.protocol import Connection, H2Protocol
from grpclib.server import Server, Stream

from llm_proto.transport import peers, trust
from llm_proto.transport.addresses import Address
from llm_proto.transport.codec import Codec, ProtocolError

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


class GuardedChannel(Channel):
    """It connects only once, so that what its first calls prove about the server holds for all."""

    def __init__(
        self,
        address: Address,
        tls: ssl.SSLContext | None = None,
        name: str | None = None,
        *,
        checks_user: bool,
    ) -> None:
        """`name` is the one that the server's certificate must have."""
        config = dataclasses.replace(CONFIGURATION, ssl_target_name_override=name)
        super().__init__(*address, ssl=tls, config=config, codec=Codec())
        self._checks_user = checks_user
        self._has_connected = False

    async def _create_connection(self) -> H2Protocol:
        if self._has_connected:
            raise ConnectionResetError("it closed the connection")
        protocol = await super()._create_connection()
        self._has_connected = True
        if self._checks_user:
            try:
                await asyncio.to_thread(trust.check_server, *_ends_of(protocol.connection))
            except BaseException:
                protocol.processor.close()
                raise
        return protocol


def _ends_of(connection: Connection) -> tuple[peers.SocketEnd, peers.SocketEnd]:
    transport = getattr(connection, "_transport", None)  # grpclib deletes it on closing
    peer, own = (transport and transport.get_extra_info(end) for end in ("peername", "sockname"))
    if not (peer and own):
        raise ConnectionResetError("it closed the connection")
    return peers.SocketEnd.of(*peer), peers.SocketEnd.of(*own)


async def receive(read: Callable[[], Awaitable[T]]) -> T:
    """Calls a stream's `recv_message`. Any fault in the bytes raises `ProtocolError`."""
    try:
        return await read()
    except NotImplementedError:
        raise ProtocolError("it is compressed") from None
    except AssertionError:
        raise ProtocolError("it is shorter than its stated length") from None


def cause_of(error: Exception) -> str:
    """Words for any of the ways in which a call fails."""
    if isinstance(error, ProtocolError):
        return f"it sent a damaged message: {error}"
    if isinstance(error, TimeoutError) and not str(error):
        return "it took too long"
    return (error.message if isinstance(error, GRPCError) else str(error)) or repr(error)


class GuardedServer(Server):
    """A message that is too large, damaged or missing ends its call with a status that says so.

    So does a `ProtocolError` that a handler raises.
    """

    def __init__(
        self, services: Iterable[Any], most_bytes: int, own_user_only: bool = False
    ) -> None:
        self._most_bytes = most_bytes
        self._own_user_only = own_user_only
        self._users = weakref.WeakKeyDictionary[Connection, int | None]()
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
        if self._own_user_only and await self._user_of(stream._stream.connection) != os.geteuid():
            raise GRPCError(
                Status.PERMISSION_DENIED,
                "it has no token, and so serves only its own user; give both ends a secret in "
                + trust.TOKEN_VARIABLE,
            )
        limit_size(stream, self._most_bytes)
        read = receive if handler.cardinality.client_streaming else _receive_request
        stream.recv_message = partial(read, stream.recv_message)
        try:
            await handler.func(stream)
        except ProtocolError as error:
            raise GRPCError(Status.INVALID_ARGUMENT, f"The message is damaged: {error}.") from None

    async def _user_of(self, connection: Connection) -> int | None:
        with suppress(ConnectionResetError):
            if connection not in self._users:
                ends = _ends_of(connection)
                self._users[connection] = await asyncio.to_thread(peers.user_at, *ends)
        return self._users.get(connection)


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
        raise ProtocolError(f"it has not arrived within {_REQUEST_SECONDS:.0f} s") from None
    if request is None:
        raise ProtocolError("it is missing")
    return request
