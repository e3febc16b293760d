"""The further processes of --api-server-count. Each has its own links to the same workers."""

import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

import structlog

from llm_gateway.commands.lifecycle import OtherApiServers
from llm_gateway.transport.ports import Listeners
from llm_proto.errors import SetupError

log = structlog.get_logger()


class ApiServerProcesses:
    """Forks the further API servers, and watches them.

    The end of any ends this process too, unless they are all draining. A child shuts down when its
    socket to this process closes, so it cannot outlive even a killed one.
    """

    def __init__(
        self, listeners: list[Listeners], run: Callable[[int, OtherApiServers], None]
    ) -> None:
        self._links: dict[int, socket.socket] = {}
        for number, own in enumerate(listeners[1:], 1):
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                others = [listener for pair in listeners if pair is not own for listener in pair]
                others += [ours, *self._links.values()]
                _run_child(partial(run, number, _Parent(theirs)), theirs, others)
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

    def is_over(self, closing: bool) -> bool:
        ended = _readable(*self._links.values())
        if not all(link.recv(1, socket.MSG_PEEK) for link in ended):
            raise SetupError("One of the API server processes ended.")
        return bool(ended) and not closing

    def are_done(self) -> bool:
        return len(_readable(*self._links.values())) == len(self._links)


class _Parent:
    """A child's view of the other API servers: its socket to the first."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def is_over(self, closing: bool) -> bool:
        return bool(_readable(self._link))

    def are_done(self) -> bool:
        return True


def _readable(*links: socket.socket) -> list[socket.socket]:
    return select.select(links, [], [], 0)[0] if links else []


def _run_child(run: Callable[[], None], link: socket.socket, unused: list[socket.socket]) -> None:
    try:
        for other in unused:
            other.close()
        with suppress(KeyboardInterrupt):
            run()
        with suppress(OSError):
            link.send(b".")  # it was asked to end, as by a Ctrl-C for them all
    except BaseException:
        log.exception("an API server process has failed")
    finally:
        os._exit(0)
