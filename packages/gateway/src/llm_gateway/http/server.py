"""Accepts HTTP connections, and owns them until they end."""

import asyncio
import logging
import socket
import ssl
import sys

import anyio
import hypercorn
import structlog
from anyio.abc import TaskGroup
from starlette.types import ASGIApp

from llm_gateway.http.connection import HttpConnection, SocketReader
from llm_gateway.http.hypercorn_internals import ServerContext
from llm_gateway.transport.ports import BACKLOG

log = structlog.get_logger()

# The kernel would take megabytes for a client that has stopped reading, before a write waits.
_UNSENT_BYTES = 2**16
_AGAIN_SECONDS = 0.5
# Uvloop's one is too few for a busy loop, whose turns are long. All would pause the streams.
_ACCEPTS_A_TURN = 64


class _Config(hypercorn.Config):
    keep_alive_max_requests = sys.maxsize
    include_server_header = False
    errorlog = logging.getLogger("hypercorn")


class HttpServer:
    """Serves an ASGI app over HTTP/1.1, with or without TLS."""

    def __init__(self, app: ASGIApp, tls: ssl.SSLContext | None, write_seconds: float) -> None:
        self._app = app
        self._tls = tls
        self._write_seconds = write_seconds
        self._context = ServerContext(_Config())
        self._connections: set[HttpConnection] = set()

    async def serve(
        self, listener: socket.socket, stopping: anyio.Event, closing_seconds: float
    ) -> None:
        """Serve until `stopping` is set. The replies under way then have `closing_seconds`."""

        listener.listen(BACKLOG)
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        async with anyio.create_task_group() as connection_tasks:
            try:
                with listener:
                    async with anyio.create_task_group() as acceptor:
                        acceptor.start_soon(self._accept, listener, connection_tasks)
                        await stopping.wait()
                        acceptor.cancel_scope.cancel()
                await self._context.close_idle_connections()
                with anyio.move_on_after(closing_seconds):
                    while self._connections:  # noqa: ASYNC110
                        await anyio.sleep(0.01)
            finally:
                for connection in self._connections:
                    connection.drop()
                connection_tasks.cancel_scope.cancel()

    async def _accept(self, listener: socket.socket, connection_tasks: TaskGroup) -> None:
        while True:
            await anyio.wait_readable(listener)
            try:
                for _ in range(_ACCEPTS_A_TURN):
                    connection_tasks.start_soon(self._serve_connection, listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:  # it has too many files open, as a rule
                log.warning("cannot accept a connection", cause=error.strerror)
                await anyio.sleep(_AGAIN_SECONDS)

    async def _serve_connection(self, accepted: socket.socket) -> None:
        loop, reader = asyncio.get_running_loop(), SocketReader()
        protocol = asyncio.StreamReaderProtocol(reader)  # with TLS, uvloop returns another one
        try:
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol, accepted, ssl=self._tls
            )
        except OSError:  # its TLS handshake has failed
            accepted.close()
            return
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        parts = self._app, self._context, reader, writer, self._write_seconds
        self._connections.add(connection := HttpConnection(*parts))
        try:
            await connection.serve()
        except Exception:
            log.exception("a connection has failed")
        finally:
            connection.dispose()
            self._connections.remove(connection)
