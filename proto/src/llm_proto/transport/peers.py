"""Finds which user has the other end of a connection within this machine, as Linux tells it."""

import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_ESTABLISHED, _LISTENING = "01", "0A"
_CREDENTIALS = struct.Struct("iII")  # process, user and group


class SocketEnd(NamedTuple):
    """One end of a TCP connection."""

    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def of(cls, host: str | bytes, port: int, *_: int) -> Self:
        """Make one from a socket's name. An IPv4 address is the same in either family of socket."""
        address = ipaddress.ip_address(host)
        return cls(getattr(address, "ipv4_mapped", None) or address, port)


class _Socket(NamedTuple):
    near: SocketEnd
    far: SocketEnd
    state: str
    user: int
    is_open: bool  # in a process; otherwise `user` may be 0, whoever made it


def are_users_known() -> bool:
    return os.access(_TABLES[0], os.R_OK)


def user_at(peer: SocketEnd, own: SocketEnd) -> int | None:
    """Find the user whose socket is at `peer`. None if that has closed, or is not local."""
    for _ in range(2):  # a table that changes as it is read can skip a line
        listeners = set[int]()
        for found in _sockets_on(peer.port):  # a table has its listeners first
            if found.state == _LISTENING:
                if found.near == peer or found.near.host.is_unspecified:
                    listeners.add(found.user)
            elif (found.near, found.far) == (peer, own):
                if found.is_open:
                    return found.user
                if found.state == _ESTABLISHED and len(listeners) == 1:  # not yet accepted
                    return listeners.pop()
    return None


def ends_of(connection: socket.socket) -> tuple[SocketEnd, SocketEnd]:
    """Return the peer's end and this process's. Raises `OSError` if the connection is lost."""
    return SocketEnd.of(*connection.getpeername()), SocketEnd.of(*connection.getsockname())


def is_own_user(connection: socket.socket) -> bool:
    """Whether the peer, over TCP or a Unix socket, runs as the same user as this process."""
    with suppress(OSError):
        if connection.family != socket.AF_UNIX:
            return user_at(*ends_of(connection)) == os.geteuid()
        found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())
    return False


def _sockets_on(port: int) -> Iterator[_Socket]:
    suffix = f":{port:04X}"
    for table in _TABLES:
        with suppress(FileNotFoundError), table.open() as lines:
            for line in lines:
                if suffix in line and (columns := line.split())[1].endswith(suffix):
                    _, near, far, state, _, _, _, user, _, inode, *_ = columns
                    yield _Socket(_parse(near), _parse(far), state, int(user), inode != "0")


def _parse(text: str) -> SocketEnd:
    """Parse an address of the table. Its host is in 32-bit words, in this machine's byte order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    return SocketEnd.of(struct.pack(f"={len(words)}I", *words), int(port, 16))
