"""Keeps local processes running, and as many workers as the load calls for."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import anyio
import structlog

from llm_gateway.fleet.fleet import Fleet
from llm_gateway.fleet.local import LocalProcess, LocalWorker
from llm_proto.errors import SetupError

log = structlog.get_logger()
T = TypeVar("T")

_PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)  # seconds before each restart in a row
_STABLE_SECONDS = 60.0  # a worker that lasted so long starts that row anew
_TURN_POLL_SECONDS = 0.1


async def supervise(fleet: Fleet, engine: int, worker: LocalWorker) -> None:
    """Run a local worker: always if its slot is fixed, and otherwise while the load calls for it.

    Raises `SetupError` if the first start of a fixed worker fails.
    """
    process, load_estimator = worker.process, fleet.pools[worker.model].load_estimator
    grace_seconds = worker.config.engine.step_timeout

    def publish(address: str | None) -> None:
        with fleet.registry.edit() as state:
            (member,) = [member for member in state.members if member.engine == engine]
            member.address, member.is_off = address or "", address is None
            member.pid = process.process.pid
        fleet.sync()

    async def monitor(address: str) -> None:
        """Publish the address, and kill the worker if it is unreachable for `grace_seconds`."""
        publish(address)
        silent_seconds = 0
        while silent_seconds < grace_seconds:
            await anyio.sleep(1)
            silent_seconds = 0 if fleet.links[engine].welcome else silent_seconds + 1
        log.warning("killing a worker that does not answer", engine=engine)
        process.process.kill()

    async def until_wanted(is_wanted: bool, seconds: float) -> None:
        """Wait until the worker has been wanted, or not, for that long."""
        ticks = 0
        while ticks <= seconds:
            await anyio.sleep(1)
            wanted = load_estimator.wanted.get(worker.slot.role, 0) > worker.slot.number
            ticks = ticks + 1 if wanted == is_wanted else 0

    def is_its_turn() -> bool:
        members = fleet.registry.read().members
        return all(each.address or each.is_off for each in members if each.engine < engine)

    if worker.slot.is_fixed:
        if not process.is_started:
            # It sizes its pool by the GPU's free memory, which nothing else may change meanwhile.
            while not is_its_turn():  # noqa: ASYNC110
                await anyio.sleep(_TURN_POLL_SECONDS)
            process.start()
        with worker.config.named_in_errors():
            await keep_running(process, monitor, engine=engine)
    while True:
        await until_wanted(True, 0)
        log.info("starting a worker for the load", engine=engine, role=worker.slot.role)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(keep_running, process, monitor, is_new=True, engine=engine))
            await until_wanted(False, load_estimator.window)
            tasks.cancel_scope.cancel()
        log.info("ending a worker that is not needed", engine=engine, role=worker.slot.role)
        if process.is_started:
            process.process.terminate()  # it hands its streams off
            with anyio.move_on_after(grace_seconds):
                await _in_thread(process.process.wait)
            process.process.kill()
            publish(None)


async def keep_running(
    process: LocalProcess,
    monitor: Callable[[str], Coroutine[Any, Any, None]] | None = None,
    is_new: bool = False,
    engine: int | None = None,
) -> None:
    """Restart a process whenever it ends, with growing pauses. One that `is_new` is first started.

    `monitor` runs with its address each time that it is up.
    """
    address, failures = "" if is_new else await _in_thread(process.wait_until_ready), 0
    cause = ""
    while True:
        if address:
            began = anyio.current_time()
            async with anyio.create_task_group() as tasks:
                if monitor is not None:
                    tasks.start_soon(monitor, address)
                cause = await _in_thread(process.wait_until_ended)
                tasks.cancel_scope.cancel()
            failures *= anyio.current_time() - began < _STABLE_SECONDS
        if cause:
            pause, failures = _PAUSES[min(failures, len(_PAUSES) - 1)], failures + 1
            event = "restarting the store" if engine is None else "restarting a worker"
            log.warning(event, engine=engine, cause=cause, after_seconds=pause)
            await anyio.sleep(pause)
        try:
            process.start()
            address = await _in_thread(process.wait_until_ready)
        except (SetupError, OSError) as error:
            address, cause = "", str(error)


async def _in_thread(wait: Callable[[], T]) -> T:
    """Call `wait` on a thread that cannot keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(wait())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
