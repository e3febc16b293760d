"""Keeps a fleet connected for as long as a command needs it."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol, TypeVar

import anyio
import structlog
from anyio.abc import TaskGroup

from llm_gateway.dialects.base import ServedModel
from llm_gateway.fleet.link import WorkerLink
from llm_gateway.service import Service
from llm_gateway.settings import ModelSettings
from llm_proto.addresses import Address
from llm_proto.errors import SetupError
from llm_proto.model_files import ModelFiles
from llm_text import TextModel

log = structlog.get_logger()
T = TypeVar("T")


class Workers(Protocol):
    """Where the workers come from. Both methods block."""

    def wait_until_ready(self) -> list[Address]: ...

    def wait_until_ended(self) -> str | None:
        """Returns what went wrong, if anything."""


def load_model(name: str, revision: str | None, settings: ModelSettings) -> ServedModel:
    path = settings.chat_template
    try:
        template = None if path is None else Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        if path is None or "{{" not in path:  # else it is the template itself
            raise SetupError(f"Cannot read the chat template {path!r}: {error}.") from None
        template = path
    reasoning = {"auto": "auto", "none": "none"}.get(settings.reasoning_parser, "think")
    text = TextModel(
        ModelFiles(name, revision),
        template,
        call_format=settings.tool_call_parser,
        reasoning=reasoning,
    )
    return ServedModel(settings.served_model_name or [name], name, text)


async def run_with_workers(
    service: Service, workers: Workers, job: Callable[[], Awaitable[None]]
) -> SetupError | None:
    """Starts the job once a worker is connected. Ends with it, with the workers or on a signal."""
    connected, errors = anyio.Event(), []

    async def supervise() -> None:
        try:
            for engine, address in enumerate(await in_thread(workers.wait_until_ready)):
                link = WorkerLink(address, engine, connected.set, vocabulary)
                service.fleet.links.append(link)
                tasks.start_soon(link.run)
            if cause := await in_thread(workers.wait_until_ended):
                errors.append(SetupError(cause))
        except SetupError as error:
            errors.append(error)
        tasks.cancel_scope.cancel()

    async def work() -> None:
        await connected.wait()
        try:
            await job()
        except SetupError as error:
            errors.append(error)
        tasks.cancel_scope.cancel()

    vocabulary = service.model.text.vocabulary
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_wait_for_signal, tasks)
        tasks.start_soon(supervise)
        tasks.start_soon(work)
    service.fleet.close(str(errors[0]) if errors else "The gateway is shutting down.")
    return errors[0] if errors else None


async def in_thread(wait: Callable[[], T]) -> T:
    """On a thread that cannot keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(wait())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


async def _wait_for_signal(tasks: TaskGroup) -> None:
    try:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            await anext(signals)
    finally:
        # A wrapper such as uv passes on the Ctrl-C that the terminal has already sent.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    log.info("shutting down")
    tasks.cancel_scope.cancel()
