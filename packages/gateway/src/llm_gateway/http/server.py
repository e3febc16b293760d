"""Runs the HTTP routes on hypercorn."""

import logging
import socket
import ssl
import sys
from typing import Any

import anyio
import hypercorn.asyncio

from llm_gateway.access import tls_context
from llm_gateway.http import shortcut
from llm_gateway.http.app import Api
from llm_gateway.service import Service
from llm_gateway.settings import GatewaySettings


class _Config(hypercorn.Config):
    backlog = 2048
    keep_alive_max_requests = sys.maxsize  # at the limit, HTTP/2 cuts live streams
    include_server_header = False
    errorlog = logging.getLogger("hypercorn")
    tls: ssl.SSLContext | None = None

    @property
    def ssl_enabled(self) -> bool:
        return self.tls is not None

    def create_ssl_context(self) -> ssl.SSLContext | None:
        return self.tls


async def serve_http(
    service: Service,
    settings: GatewaySettings,
    listener: socket.socket,
    stopping: anyio.Event,
    closing_seconds: float,
) -> None:
    config = _Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.graceful_timeout = closing_seconds
    config.tls = tls_context(settings, ["http/1.1"])  # hypercorn's HTTP/2 has no back-pressure
    api = Api(service).app(settings)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        shortcut.offer(scope, send)
        await api(scope, receive, send)

    await hypercorn.asyncio.serve(app, config, shutdown_trigger=stopping.wait)
