"""What the store and its clients agree on.

On the bulk path a client sends a lease's id. The store answers `YES` or `STALE`, the bytes move,
and the store says `YES` again. Over TCP the bytes follow on the socket. Over a Unix socket they lie
in shared memory, whose descriptor the client passes first.
"""

import socket
import time
from mmap import mmap

import xxhash

from llm_proto.generated import kvstore_pb2 as messages
from llm_proto.hashes import HASH_BYTES

__all__ = ["messages"]

VERSION = 1
ROUTE = "/llm.kvstore.v1.Store/"
KEY_BYTES, DIGEST_BYTES, LEASE_BYTES = HASH_BYTES, 16, 16
MOST_KEYS = 2**16  # in one call
MOST_LEASED_BYTES = 2**28
YES, STALE = b"+", b"-"

Data = bytes | bytearray | memoryview | mmap


class Deadline:
    """A time on the monotonic clock by which a transfer must end."""

    def __init__(self, seconds: float) -> None:
        self.at = time.monotonic() + seconds

    def left(self) -> float:
        if (seconds := self.at - time.monotonic()) <= 0:
            raise TimeoutError("it took too long")
        return seconds


def digest(key: bytes, block: Data) -> bytes:
    """Hash a block with its key, so that a whole block in the wrong place does not pass."""
    hasher = xxhash.xxh3_128(key)
    hasher.update(block)
    return hasher.digest()


def receive(connection: socket.socket, into: memoryview, deadline: Deadline) -> None:
    while into:
        connection.settimeout(deadline.left())
        if not (count := connection.recv_into(into)):
            raise ConnectionResetError("the other end has closed the bulk path")
        into = into[count:]


def send(connection: socket.socket, data: Data, deadline: Deadline) -> None:
    connection.settimeout(deadline.left())
    connection.sendall(data)
