"""The gRPC channels and servers of all our processes, with the checks that grpclib lacks."""

import asyncio
import os
import ssl
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from grpclib import GRPCError, Status
from grpclib.const import Handler

from llm_proto.transport import peers, trust
from llm_proto.transport.addresses import Address
from llm_proto.transport.codec import ProtocolError
from llm_proto.transport.grpclib_internals import (
    AnyMetadataServer,
    GrpcConnection,
    SingleConnectionChannel,
    connection_of,
    ends_of,
    limit_size,
    receive,
)

T = TypeVar("T")

CONNECT_ROUTE = "/llm.worker.v1.Worker/Connect"
HEARTBEAT_SECONDS = 0.5
WORKER_MESSAGE_BYTES = 2**28  # the most that a worker takes from a gateway
_REQUEST_SECONDS = 60.0  # for the one message of a call that is not a stream of them


class GuardedChannel(SingleConnectionChannel):
    """A channel that never reconnects, so that what its first calls prove holds for all.

    `name` is the one that the server's certificate must have. With `checks_user`, a server on
    loopback must be this user's.
    """

    def __init__(
        self,
        address: Address,
        tls: ssl.SSLContext | None = None,
        name: str | None = None,
        *,
        checks_user: bool,
    ) -> None:
        super().__init__(address, tls, name, _check_server if checks_user else None)


async def _check_server(connection: GrpcConnection) -> None:
    await asyncio.to_thread(trust.check_server, *ends_of(connection))


def cause_of(error: Exception) -> str:
    """Describe any of the ways in which a call fails."""
    if isinstance(error, ProtocolError):
        return f"it sent a damaged message: {error}"
    if isinstance(error, TimeoutError) and not str(error):
        return "it took too long"
    return (error.message if isinstance(error, GRPCError) else str(error)) or repr(error)


@dataclass(frozen=True)
class Intercepted:
    """Services whose every call goes through `intercept`, with its route and its own handler."""

    services: Iterable[Any]
    intercept: Callable[[str, Handler, Any], Awaitable[None]]

    def __mapping__(self) -> dict[str, Handler]:
        return {
            route: handler._replace(func=partial(self.intercept, route, handler))
            for service in self.services
            for route, handler in service.__mapping__().items()
        }


class GuardedServer(AnyMetadataServer):
    """A server that ends a call with a clear status if a message is too large, damaged or missing.

    It does so for a `ProtocolError` that a handler raises, too.
    """

    def __init__(
        self, services: Iterable[Any], most_bytes: int, own_user_only: bool = False
    ) -> None:
        self._most_bytes = most_bytes
        self._own_user_only = own_user_only
        self._users = weakref.WeakKeyDictionary[GrpcConnection, int | None]()
        super().__init__([Intercepted(services, self._call)])

    async def _call(self, _: str, handler: Handler, stream: Any) -> None:
        if self._own_user_only and await self._user_of(connection_of(stream)) != os.geteuid():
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

    async def _user_of(self, connection: GrpcConnection) -> int | None:
        with suppress(ConnectionResetError):
            if connection not in self._users:
                ends = ends_of(connection)
                self._users[connection] = await asyncio.to_thread(peers.user_at, *ends)
        return self._users.get(connection)


async def _receive_request(read: Callable[[], Awaitable[T | None]]) -> T:
    try:
        async with asyncio.timeout(_REQUEST_SECONDS):
            request = await receive(read)
    except TimeoutError:
        raise ProtocolError(f"it has not arrived within {_REQUEST_SECONDS:.0f} s") from None
    if request is None:
        raise ProtocolError("it is missing")
    return request
