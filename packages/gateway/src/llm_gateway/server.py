"""The gateway's life: start the links and the HTTP server, and end them in the right order."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import anyio
import hypercorn.asyncio
import structlog
from anyio.abc import TaskGroup

from llm_gateway.app import Api
from llm_gateway.dialects.base import ServedModel
from llm_gateway.fleet.fleet import Fleet
from llm_gateway.fleet.link import WorkerLink
from llm_gateway.fleet.local import LocalWorker
from llm_gateway.settings import GatewaySettings
from llm_proto.addresses import Address
from llm_proto.errors import SetupError
from llm_proto.logs import configure_logs
from llm_proto.model_files import ModelFiles
from llm_text import TextModel

log = structlog.get_logger()
T = TypeVar("T")

_CLOSING_SECONDS = 2.0  # for the streams' last events to be written


def serve(
    name: str,
    revision: str | None,
    settings: GatewaySettings,
    listener: socket.socket,
    workers: LocalWorker | list[Address],
) -> None:
    """Serve until a signal. Raises `SetupError` if it cannot start, or its local worker ends."""
    configure_logs()
    text = TextModel(ModelFiles(name, revision), _read_template(settings.chat_template))
    model = ServedModel(settings.served_model_name or [name], name, text)
    gc.freeze()
    if error := anyio.run(_Server(model, listener).run, workers):
        raise error


class _Server:
    def __init__(self, model: ServedModel, listener: socket.socket) -> None:
        self._model = model
        self._listener = listener
        self._url = f"http://{Address.of(listener)}"
        self._fleet = Fleet()
        self._connected = anyio.Event()
        self._error: SetupError | None = None

    async def run(self, workers: LocalWorker | list[Address]) -> SetupError | None:
        stopping = anyio.Event()
        async with anyio.create_task_group() as outer:
            outer.start_soon(self._serve_http, stopping)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._wait_for_signal, tasks)
                tasks.start_soon(self._announce)
                if isinstance(workers, LocalWorker):
                    tasks.start_soon(self._supervise, workers, tasks)
                else:
                    for address in workers:
                        self._add_worker(address, tasks)
            self._fleet.close(str(self._error or "The gateway is shutting down."))
            asyncio.get_running_loop().set_exception_handler(_ignore_cancellation)
            stopping.set()
            outer.cancel_scope.deadline = anyio.current_time() + _CLOSING_SECONDS + 1
        return self._error

    async def _serve_http(self, stopping: anyio.Event) -> None:
        config = hypercorn.Config()
        config.bind = [f"fd://{self._listener.detach()}"]
        config.backlog = 2048
        config.keep_alive_max_requests = sys.maxsize  # at the limit, HTTP/2 cuts live streams
        config.graceful_timeout = _CLOSING_SECONDS
        config.include_server_header = False
        config.loglevel = "WARNING"
        app: Any = Api(self._model, self._fleet).app()
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=stopping.wait)

    def _add_worker(self, address: Address, tasks: TaskGroup) -> None:
        link = WorkerLink(address, self._connected.set)
        self._fleet.links.append(link)
        tasks.start_soon(link.run)

    async def _supervise(self, worker: LocalWorker, tasks: TaskGroup) -> None:
        try:
            self._add_worker(await _in_thread(worker.wait_until_ready), tasks)
            self._error = SetupError(await _in_thread(worker.wait_until_ended))
        except SetupError as error:
            self._error = error
        tasks.cancel_scope.cancel()

    async def _announce(self) -> None:
        log.info("listening", url=self._url)
        await self._connected.wait()
        log.info("ready", url=f"{self._url}/v1", model=self._model.names[0])

    async def _wait_for_signal(self, tasks: TaskGroup) -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            await anext(signals)
        # A wrapper such as uv passes on the Ctrl-C that the terminal has already sent.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        log.info("shutting down")
        tasks.cancel_scope.cancel()


def _ignore_cancellation(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Python 3.11 logs a traceback for each connection that is cut at the deadline."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


async def _in_thread(wait: Callable[[], T]) -> T:
    return await anyio.to_thread.run_sync(wait, abandon_on_cancel=True)


def _read_template(path: str | None) -> str | None:
    try:
        return None if path is None else Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot read the chat template {path!r}: {error}.") from None
