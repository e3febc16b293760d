"""Keeps the work and the memory that media take within bounds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import anyio

from llm_proto.errors import Unavailable
from llm_proto.media import Media

T = TypeVar("T")


class MediaLimiter:
    """Reads requests' media off the event loop, and refuses more while too many bytes are held.

    A few bytes of a file can decode to megabytes, which are kept until the request ends.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._held = most_bytes, 0
        self._threads = anyio.CapacityLimiter(32)  # many, since they may wait for the network

    async def run(self, work: Callable[[], T]) -> T:
        """Do the work that reads a request's media, on a thread."""

        def checked() -> T:
            if self._held >= self._most_bytes:
                cause = "Too many images or recordings are under way. Try again later."
                raise Unavailable(cause, "queue_full")
            return work()

        return await anyio.to_thread.run_sync(checked, limiter=self._threads)

    @contextmanager
    def holding(self, media: Sequence[Media]) -> Iterator[None]:
        """Count a request's decoded media against the limit, for as long as it runs."""
        self._held += (size := sum(item.data.nbytes for item in media))
        try:
            yield
        finally:
            self._held -= size
