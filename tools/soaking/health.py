"""Times /health from a process of its own, which the load generator's lag cannot reach."""

import http.client
import json
import math
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from subprocess import PIPE
from urllib.parse import urlsplit

_GAP_SECONDS = 0.1


@contextmanager
def watching_health(url: str, seconds: list[float]) -> Iterator[None]:
    """Probes meanwhile. At the end, `seconds` gets each probe's time: infinite, if no 200 came."""
    with subprocess.Popen([sys.executable, __file__, url], stdin=PIPE, stdout=PIPE) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        child.stdout.readline()
        yield
        child.stdin.close()
        seconds += json.load(child.stdout)


def _watch(url: str) -> None:
    """Probes until its input is closed, and then prints the times."""
    seconds = []
    with suppress(KeyboardInterrupt, BrokenPipeError):
        print("ready", flush=True)
        while not select.select([sys.stdin], [], [], _GAP_SECONDS)[0]:
            seconds.append(_probe(url))
        print(json.dumps(seconds), flush=True)


def _probe(url: str) -> float:
    """Times one probe, on a new connection as a kubelet does."""
    began = time.monotonic()
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=10)) as connection,
    ):
        connection.request("GET", "/health")
        if connection.getresponse().status == 200:
            return time.monotonic() - began
    return math.inf


if __name__ == "__main__":
    _watch(sys.argv[1])
