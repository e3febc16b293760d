"""The connection between rank 0 and one other rank."""

import secrets
import select
import socket
import threading
from contextlib import suppress

from llm_proto.transport import trust

_LENGTH_BYTES, _PROOF_BYTES = 8, 32


class RankLink:
    """Whole messages over TCP. One thread receives, and any may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.silence = 0.0  # seconds, as its watcher counts them
        self._sending = threading.Lock()

    def prove_token(self, token: str, is_leader: bool) -> bool:
        """The follower goes first, so that a stranger gets nothing to guess the token from."""
        self.socket.sendall(own := secrets.token_bytes(trust.NONCE_BYTES))
        other = bytes(self._read(trust.NONCE_BYTES))
        nonces = (own, other) if is_leader else (other, own)
        if not is_leader:
            self.socket.sendall(trust.prove(token, "follower", nonces))
            return trust.is_proved(bytes(self._read(_PROOF_BYTES)), token, "leader", nonces)
        is_proved = trust.is_proved(bytes(self._read(_PROOF_BYTES)), token, "follower", nonces)
        self.socket.sendall(trust.prove(token, "leader", nonces) if is_proved else bytes(32))
        return is_proved

    def send(self, data: bytes) -> None:
        """A lost connection shows where it is read."""
        with self._sending, suppress(OSError):
            self.socket.sendall(_framed(data))

    def offer(self, data: bytes, patience: float = 0) -> None:
        """Send a short message, unless the connection is blocked."""
        if not self._sending.acquire(timeout=patience):
            return
        with suppress(OSError, ValueError):
            (poll := select.poll()).register(self.socket, select.POLLOUT)
            if poll.poll(0):
                self.socket.sendall(_framed(data))
        self._sending.release()

    def receive(self) -> bytearray:
        """Raises `OSError` once the connection is lost."""
        return self._read(int.from_bytes(self._read(_LENGTH_BYTES)))

    def close(self) -> None:
        """That ends a `send` or a `receive` that is waiting, too."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionError("the connection was closed")
            rest, self.silence = rest[count:], 0.0
        return data


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES) + data
