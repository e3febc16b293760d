"""Keeps the work and the memory that images take within bounds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import anyio

from llm_proto.errors import Unavailable
from llm_proto.media import Media

T = TypeVar("T")

_NESTS = ("messages", "input", "content", "output", "system")


class MediaLimiter:
    """A few bytes of a file can be megabytes of pixels, which are kept until the request ends."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._held = most_bytes, 0
        self._threads = anyio.CapacityLimiter(32)  # many, since they may wait for the network

    async def run(self, work: Callable[[], T]) -> T:
        """Does the work that reads a request's images."""

        def checked() -> T:
            if self._held >= self._most_bytes:
                raise Unavailable("Too many images are under way. Try again later.", "queue_full")
            return work()

        return await anyio.to_thread.run_sync(checked, limiter=self._threads)

    @contextmanager
    def holding(self, images: Sequence[Media]) -> Iterator[None]:
        self._held += (size := sum(image.data.nbytes for image in images))
        try:
            yield
        finally:
            self._held -= size


def has_images(value: object, depth: int = 7) -> bool:
    """Of a request's body, in any dialect."""
    if isinstance(value, dict):
        if value.get("type") in ("image", "image_url", "image_pil", "input_image"):
            return True
        value = [value.get(key) for key in _NESTS]
    return depth > 0 and isinstance(value, list) and any(has_images(v, depth - 1) for v in value)
