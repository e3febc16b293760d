"""Finds the backend that --response-store names, for each of a gateway's processes."""

import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import structlog

from llm_gateway.service.storage.backend import Backend
from llm_gateway.service.storage.piped import PipedBackend, serve_pipe
from llm_gateway.service.storage.sqlite import SqliteBackend
from llm_gateway.settings import GatewaySettings
from llm_proto.errors import SetupError
from llm_proto.settings import in_bytes

log = structlog.get_logger()

OpenBackend = Callable[[int], Backend]  # given the number of the process that calls it

_LEAST_BYTES = 2**20
_CHOICES = "--response-store: write memory, none, sqlite:PATH, or such as valkey://HOST:6379/0."


def find_backend(settings: GatewaySettings, processes: int) -> OpenBackend | None:
    """Check the store, and return what opens it, or None for no store. Call it before forking."""
    place = settings.response_store or os.environ.get("THROUGHLINE_RESPONSE_STORE") or "memory"
    size, ttl = in_bytes(settings.response_store_size), settings.response_store_ttl
    if size < _LEAST_BYTES:
        raise SetupError("--response-store-size: give at least 1MiB, or use --response-store none.")
    if place == "none":
        return None
    if place == "memory":
        return _in_memory(partial(SqliteBackend, None, size, ttl), processes)
    if place.startswith("sqlite:"):
        path = Path(place.removeprefix("sqlite:").removeprefix("//")).expanduser().absolute()
        return _in_file(path, size, ttl)
    return _in_valkey(place, ttl)


def _in_memory(make: Callable[[], Backend], processes: int) -> OpenBackend:
    """The first process has the records. It outlives the others, which reach it through pipes."""
    pipes = {number: socket.socketpair() for number in range(1, processes)}

    def open_in(process: int) -> Backend:
        # An end that stayed open elsewhere would hide the death of the process that it is for.
        for number, (first, other) in pipes.items():
            if process != 0:
                first.close()
            if process != number:
                other.close()
        if process != 0:
            return PipedBackend(pipes[process][1])
        backend = make()
        for first, _ in pipes.values():
            threading.Thread(target=serve_pipe, args=(backend, first), daemon=True).start()
        return backend

    return open_in


def _in_file(path: Path, size: int, ttl: float) -> OpenBackend:
    def open_in(process: int) -> SqliteBackend:
        try:
            return SqliteBackend(path, size, ttl)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SetupError(f"--response-store: cannot use {path}: {cause}.") from None

    open_in(0).close()
    return open_in


def _in_valkey(url: str, ttl: float) -> OpenBackend:
    from llm_gateway.service.storage.valkey import ValkeyBackend  # which is slow to import

    try:
        ValkeyBackend(url, ttl).check()
    except ValueError:  # its message might show the password
        raise SetupError(_CHOICES) from None
    except OSError as error:  # the other routes do not need it, and it may be starting too
        log.warning("the response store has failed", error=str(error))
    return lambda _: ValkeyBackend(url, ttl)
