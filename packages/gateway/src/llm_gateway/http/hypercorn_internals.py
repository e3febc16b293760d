"""All that the gateway uses of hypercorn beyond its public API, which cannot serve one socket.

tests/gateway/test_hypercorn_internals.py names each of these, and fails when a release moves one.
"""

import asyncio
from typing import Any, cast

import hypercorn
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from starlette.types import ASGIApp


class ServerContext(WorkerContext):
    """The state that all of a server's connections share."""

    def __init__(self, config: hypercorn.Config) -> None:
        super().__init__(max_requests=None)
        self.config = config

    async def close_idle_connections(self) -> None:
        """Close those that wait for a request now, and the others when their replies end."""
        await self.terminated.set()


class Http1Protocol(TCPServer):
    """Hypercorn's HTTP/1.1 on one socket, with no upgrade to its HTTP/2. `run` serves it."""

    def __init__(
        self,
        app: ASGIApp,
        context: ServerContext,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        loop, wrapper = asyncio.get_running_loop(), ASGIWrapper(cast(Any, app))
        super().__init__(wrapper, loop, context.config, context, cast(Any, {}), reader, writer)

    def break_cycles(self) -> None:
        """Let go of the app and the parser, which both lead back here. Call it after `run`."""
        for name in ("app", "protocol"):
            vars(self).pop(name, None)

    async def _read_data(self) -> None:
        cast(Any, self.protocol.protocol)._check_protocol = _ignore_upgrade
        await super()._read_data()
        await self.idle_task.stop()  # nothing more can come


async def _ignore_upgrade(request: object) -> None:
    """Keep a client that offers HTTP/2, as Java's does by default, on HTTP/1.1."""
