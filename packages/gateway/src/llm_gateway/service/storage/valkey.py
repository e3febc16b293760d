"""Records in Valkey or Redis, which several gateways share. Each is a list there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import valkey

_PREFIX = "throughline:responses:"
_TIMEOUT_SECONDS = 5.0  # for each read or write of the socket


class ValkeyBackend:
    """A `Backend` whose size is bounded by the server's own `maxmemory`.

    A URL that is not one raises `ValueError`. It connects when it is first used.
    """

    def __init__(self, url: str, ttl: float) -> None:
        timeouts = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], _TIMEOUT_SECONDS)
        self._client: Any = valkey.Valkey.from_url(url, **timeouts)
        self._ttl_ms = max(round(ttl * 1000), 1)

    def check(self) -> None:
        """Raise `OSError` unless the server answers. No connection is kept."""
        with _as_os_error(), self._client:
            self._client.ping()

    def create(self, owner: str, key: str, parts: Sequence[bytes]) -> None:
        self._run("RPUSH", owner, [key], *parts)

    def read(self, owner: str, keys: Sequence[str], start: int, stop: int) -> list[list[bytes]]:
        return self._run("LRANGE", owner, keys, start, stop)

    def append(self, owner: str, key: str, parts: Sequence[bytes]) -> bool:
        return bool(self._run("RPUSHX", owner, [key], *parts)[0])

    def replace_first(self, owner: str, key: str, part: bytes) -> bool:
        try:
            return bool(self._run("LSET", owner, [key], 0, part)[0])
        except OSError:  # LSET has no other way to say that the list is missing
            if self._run("EXISTS", owner, [key])[0]:
                raise
            return False

    def remove(self, owner: str, key: str, part: bytes) -> bool:
        return bool(self._run("LREM", owner, [key], 0, part)[0])

    def delete(self, owner: str, key: str) -> bool:
        return bool(self._run("DEL", owner, [key])[0])

    def _run(self, command: str, owner: str, keys: Sequence[str], *arguments: object) -> list[Any]:
        """Run a command on each record and renew its expiry, all in one transaction."""
        with _as_os_error(), self._client.pipeline() as pipeline:
            for key in keys:
                pipeline.execute_command(command, name := f"{_PREFIX}{owner}:{key}", *arguments)
                pipeline.pexpire(name, self._ttl_ms)
            return list(pipeline.execute()[::2])


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its parser lets a damaged reply's errors through
        # What comes before this quotes the command, and so the user's text.
        raise OSError(str(error).rpartition("caused error: ")[2]) from None
