"""Keeps a local worker running."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio
import structlog

from llm_gateway.fleet.fleet import Fleet
from llm_gateway.fleet.local import LocalWorker
from llm_proto.errors import SetupError

log = structlog.get_logger()
T = TypeVar("T")

_PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)  # seconds before each restart in a row
_STABLE_SECONDS = 60.0  # a worker that lasted so long starts that row anew


async def supervise(fleet: Fleet, engine: int, worker: LocalWorker, patience: float) -> None:
    """Raises `SetupError` if its very first start fails. It is killed if mute for `patience`."""

    def publish(address: str) -> None:
        with fleet.roster.edit() as state:
            (member,) = [member for member in state.members if member.engine == engine]
            member.address, member.pid = address, worker.process.pid
        fleet.sync()

    async def kill_if_frozen() -> None:
        mute = 0
        while mute < patience:
            await anyio.sleep(1)
            mute = 0 if fleet.links[engine].welcome else mute + 1
        log.warning("killing a worker that does not answer", engine=engine)
        worker.process.kill()

    address, failures = await _in_thread(worker.wait_until_ready), 0
    while True:
        publish(address)
        began = anyio.current_time()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(kill_if_frozen)
            cause = await _in_thread(worker.wait_until_ended)
            tasks.cancel_scope.cancel()
        failures *= anyio.current_time() - began < _STABLE_SECONDS
        address = ""
        while not address:
            pause = _PAUSES[min(failures, len(_PAUSES) - 1)]
            failures += 1
            log.warning("restarting a worker", engine=engine, cause=cause, after_seconds=pause)
            await anyio.sleep(pause)
            try:
                worker.start()
                address = await _in_thread(worker.wait_until_ready)
            except (SetupError, OSError) as error:
                cause = str(error)


async def _in_thread(wait: Callable[[], T]) -> T:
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
