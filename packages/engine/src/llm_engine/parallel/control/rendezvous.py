"""Where ranks tell each other their addresses, and how a machine's other users are kept out.

Torch's TCP store, and the ports of gloo and NCCL, let anyone in.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
from torch.distributed import FileStore, Store, TCPStore

from llm_proto.errors import SetupError
from llm_proto.transport import peers
from llm_proto.transport.addresses import Address

_WAIT = timedelta(days=1)  # the control group decides when a rank has failed


def create_store(host: str, is_private: bool) -> tuple[Store, str | int]:
    """Create torch's store, and return it with its path or port.

    A private one is for ranks that can open this process's files.
    """
    if is_private:
        # It is never closed: the store writes to this path once more, whenever it is collected.
        path = f"/proc/{os.getpid()}/fd/{os.memfd_create('rendezvous')}"
        return open_store(host, path), path
    listener = Address(host, 0).listen()
    port = Address.of(listener).port
    return TCPStore(host, port, None, True, _WAIT, False, master_listen_fd=listener.detach()), port


def open_store(host: str, location: str | int) -> Store:
    if isinstance(location, int):
        return TCPStore(host, location, timeout=_WAIT)
    store = FileStore(location)
    store.set_timeout(_WAIT)
    return store


@contextmanager
def refusing_other_users() -> Iterator[None]:
    """Raise `SetupError` if another user has connected to a port that the block opened."""
    process = psutil.Process()
    before = {each.laddr for each in process.net_connections("tcp") if not each.raddr}
    yield
    connections = process.net_connections("tcp")
    ports = {each.laddr[1] for each in connections if not each.raddr and each.laddr not in before}
    for each in connections:
        if each.raddr and each.laddr[1] in ports:
            user = peers.user_at(peers.SocketEnd.of(*each.raddr), peers.SocketEnd.of(*each.laddr))
            if user not in (None, 0, os.geteuid()):
                raise SetupError(
                    f"Another user (uid {user}) has connected to a port of the ranks, and could "
                    "read what they compute. Start again once that process has ended."
                )
