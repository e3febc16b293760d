"""Notices a client that has stopped reading. A timer for each write would be too slow."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import structlog

from llm_proto.errors import Unavailable

log = structlog.get_logger()


class ClientStalled(Unavailable):
    """Raised when a client has taken no data for a whole --client-write-timeout."""

    def __init__(self) -> None:
        super().__init__("The client stopped reading.")


class StallWatch:
    """Detects a write that does not return. Enter it around each write, inside `guarding`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._edges = 0  # odd during a write

    def __enter__(self) -> None:
        self._edges += 1

    def __exit__(self, *_: object) -> None:
        self._edges += 1

    @asynccontextmanager
    async def guarding(self) -> AsyncIterator[None]:
        """Cuts the block short, with `ClientStalled`, when one write has lasted a whole period."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check(before: int) -> None:
            nonlocal timer
            if before == self._edges and before % 2:
                scope.cancel()
            else:
                timer = loop.call_later(self._seconds, check, self._edges)

        timer = loop.call_later(self._seconds, check, 0)
        try:
            with anyio.CancelScope() as scope:
                yield
        finally:
            timer.cancel()
        if scope.cancelled_caught:
            log.warning("dropping a client that has stopped reading")
            raise ClientStalled
