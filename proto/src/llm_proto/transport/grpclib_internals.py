"""All that the servers use of grpclib's private API, so that an upgrade can break only this file.

grpclib has no public way to set keepalive, limit a message's size or check a new connection.
"""

import ssl
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.config import Configuration
from grpclib.protocol import Connection, H2Protocol
from grpclib.server import Server, Stream

from llm_proto.transport.addresses import Address
from llm_proto.transport.codec import Codec, ProtocolError
from llm_proto.transport.peers import SocketEnd

T = TypeVar("T")

CLOSED = "it closed the connection"


def configuration(server_name: str | None = None) -> Configuration:
    """Make the settings of a connection. `server_name` is what the certificate must have."""
    return Configuration(
        # Keepalive needs all five options, or it never fires.
        _keepalive_time=10.0,
        _keepalive_timeout=20.0,
        _keepalive_permit_without_calls=True,
        _http2_max_pings_without_data=0,
        _http2_min_sent_ping_interval_without_data=5.0,
        # Far above a stream's window, so that one unread stream cannot stall the connection.
        http2_connection_window_size=2**30,
        http2_stream_window_size=2**22,
        ssl_target_name_override=server_name,
    )


GrpcConnection = Connection  # for annotations elsewhere


class SingleConnectionChannel(Channel):
    """A channel that connects only once, and awaits `check` before it sends any call."""

    def __init__(
        self,
        address: Address,
        tls: ssl.SSLContext | None,
        server_name: str | None,
        check: Callable[[Connection], Awaitable[None]] | None,
    ) -> None:
        super().__init__(*address, ssl=tls, config=configuration(server_name), codec=Codec())
        self._check = check
        self._has_connected = False

    async def _create_connection(self) -> H2Protocol:
        if self._has_connected:
            raise ConnectionResetError(CLOSED)
        protocol = await super()._create_connection()
        self._has_connected = True
        if self._check is not None:
            try:
                await self._check(protocol.connection)
            except BaseException:
                protocol.processor.close()
                raise
        return protocol


class AnyMetadataServer(Server):
    """A server that answers a call whatever bytes its metadata has."""

    def __init__(self, services: Iterable[Any]) -> None:
        super().__init__(list(services), codec=Codec(), config=configuration())
        self._h2_config.header_encoding = "latin-1"  # a byte beyond ASCII would end the connection

    def _protocol_factory(self) -> H2Protocol:
        """Drop binary metadata: no service reads it, and grpclib hangs where it is damaged."""
        protocol: Any = super()._protocol_factory()
        accept = protocol.handler.accept
        protocol.handler.accept = lambda stream, headers, release: accept(
            stream, [header for header in headers if not header[0].endswith("-bin")], release
        )
        return protocol  # type: ignore[no-any-return]


def route_of(stream: Stream[Any, Any]) -> str:
    return stream._method_name


def connection_of(stream: Stream[Any, Any]) -> Connection:
    return stream._stream.connection


def ends_of(connection: Connection) -> tuple[SocketEnd, SocketEnd]:
    """Return the peer's end and this process's. Raises `ConnectionResetError` once it is closed."""
    transport = getattr(connection, "_transport", None)  # grpclib deletes it on closing
    peer, own = (transport and transport.get_extra_info(end) for end in ("peername", "sockname"))
    if not (peer and own):
        raise ConnectionResetError(CLOSED)
    return SocketEnd.of(*peer), SocketEnd.of(*own)


def limit_size(stream: Stream[Any, Any], most_bytes: int) -> None:
    """Refuse larger messages on a stream, in place of any earlier limit.

    grpclib asks for a whole message at once, so its size is known before it is buffered.
    """
    inner: Any = stream._stream

    async def read(size: int) -> Any:
        if size > most_bytes:
            message = f"The message is over the limit of {most_bytes:,} bytes."
            raise GRPCError(Status.RESOURCE_EXHAUSTED, message)
        return await inner.buffer.read(size)

    inner.recv_data = read


async def receive(read: Callable[[], Awaitable[T]]) -> T:
    """Call a stream's `recv_message`, so that any fault in the bytes raises `ProtocolError`."""
    try:
        return await read()
    except NotImplementedError:
        raise ProtocolError("it is compressed") from None
    except AssertionError:
        raise ProtocolError("it is shorter than its stated length") from None


async def send_first(write: Callable[[], Awaitable[None]]) -> None:
    """Call a stream's `send_message` on a connection that may have been reset as it opened."""
    try:
        await write()
    except AttributeError as error:
        if error.name != "_transport":
            raise
        raise ConnectionResetError(CLOSED) from None
