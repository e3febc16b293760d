"""The tier in Valkey or Redis, which several stores share.

A value is the digest, then the block. A store that has a token adds a signature, since anyone can
compute a digest, and takes no value without it.
"""

import hmac
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import valkey

from llm_kvstore.memory import StoredBlock
from llm_kvstore.protocol import DIGEST_BYTES, Data
from llm_proto.errors import SetupError

_PREFIX, _SIGNED_PREFIX = b"throughline:1:", b"throughline:2:"  # with the format's version
_TIMEOUT_SECONDS = 0.25  # for each read or write of the socket
_REST_SECONDS = 2.0  # after a failure, so that one that is down costs no time


class ValkeyTier:
    """Keeps blocks in Valkey or Redis, each until it has been unused for `ttl` seconds."""

    name = "valkey"

    def __init__(self, url: str, ttl: int, token: str | None = None) -> None:
        timeouts = dict.fromkeys(["socket_timeout", "socket_connect_timeout"], _TIMEOUT_SECONDS)
        try:
            self._client: Any = valkey.Valkey.from_url(url, **timeouts)
        except ValueError:  # its message might show the password
            raise SetupError("--valkey: write a URL, such as valkey://HOST:6379/0.") from None
        self._ttl = ttl
        self._secret = hmac.digest(os.fsencode(token), b"valkey", "sha256") if token else None
        self._resting_until = 0.0

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        pipeline = self._client.pipeline(transaction=False)
        for key in keys:
            pipeline.expire(self._name(key), self._ttl)  # it says whether there is one
        return [bool(found) for found in self._call(pipeline.execute)]

    def touch(self, keys: Sequence[bytes]) -> None:
        """Do nothing: the server keeps its own order."""

    def read(self, block: StoredBlock) -> bool:
        if (value := self._call(self._client.get, self._name(block.key))) is None:
            return False
        # Any other value fails for want of a digest.
        if isinstance(value, bytes) and len(value) >= (end := DIGEST_BYTES + len(block.data)):
            digest, data = value[:DIGEST_BYTES], memoryview(value)[DIGEST_BYTES:end]
            if hmac.compare_digest(value[end:], self._sign(block.key, digest, data)):
                block.digest, block.data[:] = digest, data
        return True

    def write(self, block: StoredBlock) -> None:
        value = b"".join(
            [block.digest, block.data, self._sign(block.key, block.digest, block.data)]
        )
        self._call(self._client.set, self._name(block.key), value, self._ttl)

    def drop(self, key: bytes) -> None:
        self._call(self._client.delete, self._name(key))

    def _name(self, key: bytes) -> bytes:
        """Name a block's value.

        Each token has its own names, so that two fleets do not take each other's values for damage.
        """
        if self._secret is None:
            return _PREFIX + key
        return _SIGNED_PREFIX + hmac.digest(self._secret, key, "sha256")

    def _sign(self, key: bytes, digest: bytes, data: Data) -> bytes:
        """Sign a block's very bytes, since other bytes with the same digest can be made."""
        if self._secret is None:
            return b""
        signature = hmac.new(self._secret, key + digest, "sha256")
        signature.update(data)
        return signature.digest()

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        if time.monotonic() < self._resting_until:
            raise OSError("it has just failed")
        try:
            return method(*arguments)
        except Exception as error:  # its parser lets a damaged reply's errors through
            if not isinstance(error, valkey.ResponseError):  # one that is full can still be read
                self._resting_until = time.monotonic() + _REST_SECONDS
            raise OSError(str(error)) from None
