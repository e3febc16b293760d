"""The store's end of the bulk path. A lease's id is the proof that it asks for."""

import os
import secrets
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress

from llm_kvstore.protocol import LEASE_BYTES, STALE, YES, Deadline, receive, send
from llm_kvstore.store import Lease, Store
from llm_proto.transport import peers

_MOST_CONNECTIONS = 2048
_FIRST_SECONDS = 10.0  # to show a lease


class BulkServer:
    """Moves blocks' bytes, with a thread for each connection: sockets and copies need no GIL."""

    def __init__(self, store: Store, listener: socket.socket, own_user_only: bool = False) -> None:
        self.port: int = listener.getsockname()[1]
        self.name = f"throughline-kv-{secrets.token_hex(16)}" if sys.platform == "linux" else ""
        self._store = store
        self._own_user_only = own_user_only
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listeners = [listener]
        if self.name:
            listeners.append(socket.create_server(f"\0{self.name}", family=socket.AF_UNIX))
        for each in listeners:
            threading.Thread(target=self._accept, args=[each], daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while self._room.acquire():
            try:
                connection = listener.accept()[0]
            except OSError:  # too many open files, perhaps
                self._room.release()
                time.sleep(0.1)
            else:
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, ExitStack() as stack:
            stack.callback(self._room.release)
            if self._own_user_only and not peers.is_own_user(connection):
                return
            shared, deadline = None, Deadline(_FIRST_SECONDS)
            if connection.family == socket.AF_UNIX:
                connection.settimeout(deadline.left())
                for shared in socket.recv_fds(connection, 1, 1)[1]:
                    stack.callback(os.close, shared)
            while True:
                receive(connection, lease_id := memoryview(bytearray(LEASE_BYTES)), deadline)
                with self._store.using(bytes(lease_id)) as lease:
                    if lease is None:
                        send(connection, STALE, Deadline(1))
                        return
                    send(connection, YES, lease.deadline)
                    _move(connection, shared, lease)
                send(connection, YES, Deadline(1))
                deadline = Deadline(1e9)


def _move(connection: socket.socket, shared: int | None, lease: Lease) -> None:
    """Copy a lease's blocks to or from the client.

    Shared memory is read and written as a file: a mapping would fault if its owner shrank it.
    """
    for i, block in enumerate(lease.blocks):
        if shared is not None:
            copy = os.preadv if lease.is_put else os.pwritev
            copy(shared, [block.data], i * len(block.data))  # a short one fails its digest
        elif lease.is_put:
            receive(connection, memoryview(block.data), lease.deadline)
        else:
            send(connection, block.data, lease.deadline)
