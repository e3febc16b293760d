"""`gateway serve`: starts the servers, and ends them in the right order."""

import asyncio
import gc
from contextlib import closing
from typing import Any

import anyio
import structlog

from llm_gateway.access import tls_context
from llm_gateway.dialects.base import ServedModel
from llm_gateway.http.server import serve_http
from llm_gateway.ports import Listeners
from llm_gateway.rpc.server import serve_rpc
from llm_gateway.running import Workers, run_with_workers
from llm_gateway.service import Service
from llm_gateway.settings import GatewaySettings
from llm_gateway.siblings import Siblings
from llm_gateway.telemetry.metrics import Meters
from llm_proto.addresses import Address
from llm_proto.errors import SetupError
from llm_proto.traces import Tracer

log = structlog.get_logger()

_CLOSING_SECONDS = 2.0  # for the streams' last events to be written


def serve(
    model: ServedModel,
    settings: GatewaySettings,
    listeners: list[Listeners],
    workers: Workers,
    collector: str | None,
) -> None:
    """Serve until a signal. Raises `SetupError` if it cannot start, or a process of it ends."""

    def run(own: Listeners, source: Workers, speaks: bool = False) -> None:
        meters.process = listeners.index(own)
        with closing(Tracer("gateway", collector)) as tracer:
            service = Service(model, settings, meters, tracer)
            options = {"use_uvloop": True}
            if error := anyio.run(
                _run, service, settings, own, source, speaks, backend_options=options
            ):
                raise error

    tls_context(settings, ["h2"])  # so that a bad file is reported once, and early
    meters = Meters(model.names[0], len(listeners))
    gc.freeze()
    with Siblings(listeners, workers, run) as siblings:
        run(listeners[0], siblings, speaks=True)


async def _run(
    service: Service, settings: GatewaySettings, own: Listeners, workers: Workers, speaks: bool
) -> SetupError | None:
    stopping = anyio.Event()
    url = f"{'https' if settings.ssl_certfile else 'http'}://{Address.of(own.http)}"
    grpc = str(Address.of(own.grpc))

    async def announce() -> None:
        if speaks:
            log.info("ready", url=f"{url}/v1", grpc=grpc, model=service.model.names[0])
        await anyio.sleep_forever()

    async with anyio.create_task_group() as servers:
        servers.start_soon(serve_http, service, settings, own.http, stopping, _CLOSING_SECONDS)
        servers.start_soon(serve_rpc, service, settings, own.grpc, stopping, _CLOSING_SECONDS)
        if speaks:
            log.info("listening", url=url, grpc=grpc)
        error = await run_with_workers(service, workers, announce)
        asyncio.get_running_loop().set_exception_handler(_ignore_cancellation)
        stopping.set()
        servers.cancel_scope.deadline = anyio.current_time() + _CLOSING_SECONDS + 1
    return error


def _ignore_cancellation(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Python 3.11 logs a traceback for each connection that is cut at the deadline."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)
