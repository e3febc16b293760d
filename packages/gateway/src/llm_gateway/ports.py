"""Takes the gateway's ports, before anything slow happens."""

import resource
import socket
from contextlib import suppress
from typing import NamedTuple

from llm_gateway.settings import GatewaySettings
from llm_proto.addresses import Address
from llm_proto.errors import SetupError

BACKLOG = 2048  # connections that may wait to be accepted
_GRPC_PORTS = range(50051, 50100)


class Listeners(NamedTuple):
    http: socket.socket
    grpc: socket.socket


def allow_many_sockets() -> None:
    """Each request under way has one, and a process's usual limit is 1,024 files."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def listen(settings: GatewaySettings) -> list[Listeners]:
    """A pair for each process. The kernel spreads connections over sockets that share a port."""
    first = Listeners(Address(settings.host, settings.port).listen(), _listen_grpc(settings))
    if settings.api_server_count == 1:
        return [first]
    # They were first taken unshared, since a shared port can be joined even if it is another's.
    http, grpc = map(Address.of, first)
    first.http.close()
    first.grpc.close()
    return [
        Listeners(http.listen(shared=True), grpc.listen(shared=True))
        for _ in range(settings.api_server_count)
    ]


def _listen_grpc(settings: GatewaySettings) -> socket.socket:
    for port in _GRPC_PORTS if settings.grpc_port is None else ():
        with suppress(SetupError):
            return Address(settings.host, port).listen()
    return Address(settings.host, settings.grpc_port or 0).listen()
