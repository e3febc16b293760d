"""The further processes of --api-server-count. Each has its own links to the same workers."""

import os
import queue
import select
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

from llm_gateway.ports import Listeners
from llm_gateway.running import Workers
from llm_proto.addresses import Address


class Siblings:
    """Forks them, and stands for the workers in this process: the end of either ends it.

    A sibling reads the workers' addresses from a socket, and shuts down when that closes. So it
    cannot outlive this process, even a killed one.
    """

    def __init__(
        self,
        listeners: list[Listeners],
        workers: Workers,
        run: Callable[[Listeners, Workers], None],
    ) -> None:
        self._workers = workers
        self._links: dict[int, socket.socket] = {}
        for own in listeners[1:]:
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                others = [listener for pair in listeners if pair is not own for listener in pair]
                others += [ours, *self._links.values()]
                _be_sibling(partial(run, own, _Parent(theirs)), theirs, others)
            self._links[pid] = ours
            for unused in (theirs, *own):
                unused.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_WR)
        for pid in self._links:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def wait_until_ready(self) -> list[Address]:
        addresses = self._workers.wait_until_ready()
        for link in self._links.values():
            with suppress(OSError):
                link.sendall(" ".join(map(str, addresses)).encode() + b"\n")
        return addresses

    def wait_until_ended(self) -> str | None:
        ends: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        for wait in (self._workers.wait_until_ended, self._wait_for_sibling):
            threading.Thread(target=lambda wait=wait: ends.put(wait()), daemon=True).start()
        return ends.get()

    def _wait_for_sibling(self) -> str | None:
        ended = select.select(list(self._links.values()), [], [])[0][0]
        return None if ended.recv(1) else "One of the API server processes ended."


class _Parent:
    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def wait_until_ready(self) -> list[Address]:
        with self._link.makefile() as lines:
            return list(map(Address.parse, lines.readline().split()))

    def wait_until_ended(self) -> str | None:
        with suppress(OSError):
            self._link.recv(1)
        return None


def _be_sibling(run: Callable[[], None], link: socket.socket, unused: list[socket.socket]) -> None:
    try:
        for other in unused:
            other.close()
        with suppress(KeyboardInterrupt):
            run()
        with suppress(OSError):
            link.send(b".")  # it was asked to end, as by a Ctrl-C for them all
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
