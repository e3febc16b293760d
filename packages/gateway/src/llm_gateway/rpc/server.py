"""Runs the gRPC service with health and reflection, behind the API key and a limit on sizes."""

import socket

import anyio
from grpclib import GRPCError, Status
from grpclib.const import Handler
from grpclib.health.check import ServiceCheck
from grpclib.health.service import Health
from grpclib.reflection.service import ServerReflection

from llm_gateway.rpc.handlers import AnyStream, GatewayHandlers
from llm_gateway.service.service import InferenceService
from llm_gateway.settings import GatewaySettings
from llm_gateway.transport.access import WRONG_KEY, ApiKeys, tls_context
from llm_gateway.transport.ports import BACKLOG
from llm_proto.transport import channel


class _KeyCheck:
    """Checks each call's API key, and counts the calls under way. Health checks are exempt."""

    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys
        self.calls = 0

    async def __call__(self, route: str, handler: Handler, stream: AnyStream) -> None:
        is_health = route.startswith("/grpc.health.")
        if not is_health and not self._keys.admit((stream.metadata or {}).items()):
            raise GRPCError(Status.UNAUTHENTICATED, WRONG_KEY)
        self.calls += not is_health
        try:
            await handler.func(stream)
        finally:
            self.calls -= not is_health


async def serve_rpc(
    service: InferenceService,
    settings: GatewaySettings,
    listener: socket.socket,
    stopping: anyio.Event,
    closing_seconds: float,
    keys: ApiKeys,
) -> None:
    async def is_ready() -> bool:
        return service.is_ready

    handlers = GatewayHandlers(service, keys)
    health = Health({handlers: [ServiceCheck(is_ready, check_ttl=0.2)]})
    services = ServerReflection.extend([handlers, health])
    key_check = _KeyCheck(keys)
    server = channel.GuardedServer(
        [channel.Intercepted(services, key_check)], service.max_request_bytes
    )
    await server.start(sock=listener, backlog=BACKLOG, ssl=tls_context(settings, ["h2"]))
    try:
        await stopping.wait()
        with anyio.move_on_after(closing_seconds):  # closing would leave them with no status
            while key_check.calls:  # noqa: ASYNC110
                await anyio.sleep(0.01)
    finally:
        server.close()
