"""Keeps resolving the workers' host names, and records their addresses in the registry."""

import socket
from collections.abc import Callable

import anyio
import structlog

from llm_gateway.fleet.registry import WorkerRegistry
from llm_proto.transport.addresses import Address

log = structlog.get_logger()

_INTERVAL_SECONDS = 2.0
_LOOKUP_SECONDS = 5.0


async def resolve(source: str) -> list[str]:
    """Return the addresses of a HOST:PORT, or raise `OSError`.

    A host with both kinds of address is one worker, so IPv4 wins.
    """
    host, port = Address.parse(source)
    try:
        with anyio.fail_after(_LOOKUP_SECONDS):
            found = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(str(error)) from None
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({str(Address(str(entry[4][0]), port)) for entry in found})


async def discover(registry: WorkerRegistry, changed: Callable[[], None]) -> None:
    """Resolve every source at intervals, until cancelled.

    While a name does not resolve, its workers stay: the name server may be all that is down.
    """
    failing: set[str] = set()

    async def look_up(source: str) -> None:
        try:
            addresses = await resolve(source)
        except OSError as error:
            if source not in failing:
                log.warning("cannot resolve a worker", name=source, cause=str(error) or "no answer")
            failing.add(source)
            return
        failing.discard(source)
        with registry.edit() as state:
            if source in state.sources:
                state.set_addresses(source, addresses)
        changed()

    while True:
        async with anyio.create_task_group() as tasks:
            for source in registry.read().sources:
                tasks.start_soon(look_up, source)
        await anyio.sleep(_INTERVAL_SECONDS)
