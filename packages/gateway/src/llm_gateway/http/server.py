"""Accepts HTTP connections, and owns them until they end."""

import asyncio
import logging
import socket
import ssl
import sys

import anyio
import hypercorn
import structlog
from hypercorn.asyncio.worker_context import WorkerContext
from starlette.types import ASGIApp

from llm_gateway.http.connection import Connection, Reader
from llm_gateway.ports import BACKLOG

log = structlog.get_logger()

# The kernel would take megabytes for a client that has stopped reading, before a write waits.
_UNSENT_BYTES = 2**16


class _Config(hypercorn.Config):
    keep_alive_max_requests = sys.maxsize
    include_server_header = False
    errorlog = logging.getLogger("hypercorn")


class HttpServer:
    def __init__(self, app: ASGIApp, tls: ssl.SSLContext | None, write_seconds: float) -> None:
        self._app = app
        self._tls = tls
        self._write_seconds = write_seconds
        self._config = _Config()
        self._context = WorkerContext(max_requests=None)
        self._connections: set[Connection] = set()

    async def serve(
        self, listener: socket.socket, stopping: anyio.Event, closing_seconds: float
    ) -> None:
        """Once `stopping` is set, the replies under way have `closing_seconds` to end."""

        def accept(reader: Reader, writer: asyncio.StreamWriter) -> None:
            if stopping.is_set():  # its TLS handshake was under way
                writer.transport.abort()
                return
            parts = self._app, self._config, self._context, reader, writer, self._write_seconds
            self._connections.add(connection := Connection(*parts))
            tasks.start_soon(self._attend, connection)

        def protocol() -> asyncio.Protocol:
            reader = Reader()
            return asyncio.StreamReaderProtocol(reader, lambda _, writer: accept(reader, writer))

        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        async with anyio.create_task_group() as tasks:
            server = await asyncio.get_running_loop().create_server(
                protocol, sock=listener, backlog=BACKLOG, ssl=self._tls
            )
            try:
                await stopping.wait()
                server.close()
                await self._context.terminated.set()  # which closes the idle ones
                with anyio.move_on_after(closing_seconds):
                    while self._connections:  # noqa: ASYNC110
                        await anyio.sleep(0.01)
            finally:
                server.close()
                for connection in self._connections:
                    connection.drop()

    async def _attend(self, connection: Connection) -> None:
        try:
            await connection.serve()
        except Exception:
            log.exception("a connection has failed")
        finally:
            connection.drop()
            self._connections.remove(connection)
