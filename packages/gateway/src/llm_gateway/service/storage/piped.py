"""Lets a gateway's other processes use the records in the first one's memory."""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from llm_gateway.service.storage.backend import Backend, RecordTooLarge

_LENGTH_BYTES = 8  # before each message


class _Reply(msgspec.Struct):
    value: Any = None
    failure: str | None = None
    is_too_large: bool = False


class PipedBackend:
    """A `Backend` that passes each call down a socket, to `serve_pipe` at its other end."""

    def __init__(self, pipe: socket.socket) -> None:
        self._pipe, self._lock = pipe, threading.Lock()

    def create(self, owner: str, key: str, parts: Sequence[bytes]) -> None:
        self._call("create", owner, key, parts)

    def read(self, owner: str, keys: Sequence[str], start: int, stop: int) -> list[list[bytes]]:
        return list(self._call("read", owner, keys, start, stop))

    def append(self, owner: str, key: str, parts: Sequence[bytes]) -> bool:
        return bool(self._call("append", owner, key, parts))

    def replace_first(self, owner: str, key: str, part: bytes) -> bool:
        return bool(self._call("replace_first", owner, key, part))

    def remove(self, owner: str, key: str, part: bytes) -> bool:
        return bool(self._call("remove", owner, key, part))

    def delete(self, owner: str, key: str) -> bool:
        return bool(self._call("delete", owner, key))

    def _call(self, *call: object) -> Any:
        with self._lock:
            _send(self._pipe, call)
            reply = msgspec.msgpack.decode(_receive(self._pipe), type=_Reply)
        if reply.is_too_large:
            raise RecordTooLarge
        if reply.failure is not None:
            raise OSError(reply.failure)
        return reply.value


def serve_pipe(backend: Backend, pipe: socket.socket) -> None:
    """Answer a `PipedBackend` until its process ends."""
    with pipe, suppress(OSError):
        while True:
            method, *arguments = msgspec.msgpack.decode(_receive(pipe))
            try:
                reply = _Reply(getattr(backend, method)(*arguments))
            except Exception as error:
                reply = _Reply(None, str(error), isinstance(error, RecordTooLarge))
            _send(pipe, reply)


def _send(pipe: socket.socket, message: object) -> None:
    data = msgspec.msgpack.encode(message)
    pipe.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def _receive(pipe: socket.socket) -> bytearray:
    return _exactly(pipe, int.from_bytes(_exactly(pipe, _LENGTH_BYTES)))


def _exactly(pipe: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := pipe.recv_into(rest)):
            raise OSError("another API server process has ended")
        rest = rest[count:]
    return data
