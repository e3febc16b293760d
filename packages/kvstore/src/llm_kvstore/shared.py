"""The tier in Valkey or Redis, which several stores share."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import valkey

from llm_kvstore.memory import Block
from llm_kvstore.protocol import DIGEST_BYTES
from llm_proto.errors import SetupError

_PREFIX = b"throughline:1:"  # with the format's version; a value is the digest, then the block
_TIMEOUT_SECONDS = 0.25  # for each read or write of the socket
_REST_SECONDS = 2.0  # after a failure, so that one that is down costs no time


class Shared:
    name = "valkey"

    def __init__(self, url: str, ttl: int) -> None:
        timeouts = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], _TIMEOUT_SECONDS)
        try:
            self._client: Any = valkey.Valkey.from_url(url, **timeouts)
        except ValueError:  # its message might show the password
            raise SetupError("--valkey: write a URL, such as valkey://HOST:6379/0.") from None
        self._ttl = ttl
        self._resting_until = 0.0

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.expire(_PREFIX + key, self._ttl)  # it says whether there is one
        return [bool(found) for found in self._call(pipeline.execute)]

    def touch(self, keys: Sequence[bytes]) -> None:
        """The server keeps its own order."""

    def read(self, block: Block) -> bool:
        if (value := self._call(self._client.get, _PREFIX + block.key)) is None:
            return False
        # Any other value fails for want of a digest.
        if isinstance(value, bytes) and len(value) == DIGEST_BYTES + len(block.data):
            block.digest, block.data[:] = value[:DIGEST_BYTES], memoryview(value)[DIGEST_BYTES:]
        return True

    def write(self, block: Block) -> None:
        value = b"".join([block.digest, block.data])
        self._call(self._client.set, _PREFIX + block.key, value, self._ttl)

    def drop(self, key: bytes) -> None:
        self._call(self._client.delete, _PREFIX + key)

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        if time.monotonic() < self._resting_until:
            raise OSError("it has just failed")
        try:
            return method(*arguments)
        except Exception as error:  # its parser lets a damaged reply's errors through
            if not isinstance(error, valkey.ResponseError):  # one that is full can still be read
                self._resting_until = time.monotonic() + _REST_SECONDS
            raise OSError(str(error)) from None
