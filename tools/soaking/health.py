"""Times /health from a process of its own, which the load generator's lag cannot reach."""

import http.client
import math
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

_GAP_SECONDS = 0.1


@contextmanager
def watching_health(url: str, seconds: list[float]) -> Iterator[None]:
    """At the end, `seconds` gets each probe's time, which is infinite if it got no 200."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_watch, args=(url, theirs), daemon=True).start()
    theirs.close()
    with ours:
        ours.recv()
        yield
        ours.send("stop")
        seconds += ours.recv()


def _watch(url: str, parent: "Connection[object, object]") -> None:
    seconds = []
    with suppress(KeyboardInterrupt, BrokenPipeError):
        parent.send("ready")
        while not parent.poll(_GAP_SECONDS):
            seconds.append(_probe(url))
        parent.send(seconds)


def _probe(url: str) -> float:
    """On a new connection, as a kubelet does."""
    began = time.monotonic()
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=10)) as connection,
    ):
        connection.request("GET", "/health")
        if connection.getresponse().status == 200:
            return time.monotonic() - began
    return math.inf
