"""A client's end of the bulk path."""

import mmap
import os
import socket
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from llm_kvstore import protocol
from llm_kvstore.client import StoreClient, StoreError, StoreSession
from llm_kvstore.memory import POPULATE
from llm_kvstore.protocol import YES, Deadline, digest, messages, receive, send
from llm_proto.transport import peers, trust
from llm_proto.transport.codec import ProtocolError

_BUFFER_BYTES = 2**24


class BulkChannel:
    """A buffer for `capacity` blocks of one size, and a connection. It serves one thread."""

    def __init__(self, client: StoreClient, size: int, share_memory: bool = True) -> None:
        self.capacity = min(max(_BUFFER_BYTES // size, 1), 1024)
        self._client = client
        self._size = size
        self._may_share = share_memory and hasattr(os, "memfd_create")
        self._session: StoreSession | None = None
        self._connection = socket.socket()
        self._allocate()

    @property
    def shares_memory(self) -> bool:
        return self._connection.family == socket.AF_UNIX

    def put(self, keys: Sequence[bytes], deadline: Deadline) -> int:
        """Stores the first rows of `blocks`. Returns how many the store had room for."""
        digests = b"".join(digest(key, self.blocks[i].data) for i, key in enumerate(keys))
        ask = messages.Ask(keys=b"".join(keys), size=self._size, digests=digests)
        return self._transfer("Put", ask, deadline).count

    def get(self, keys: Sequence[bytes], deadline: Deadline, trace: str = "") -> int:
        """Fills the first rows of `blocks`. Returns how many, up to the first that is not whole."""
        ask = messages.Ask(keys=b"".join(keys), size=self._size, traceparent=trace)
        grant, width = self._transfer("Get", ask, deadline), protocol.DIGEST_BYTES
        digests = grant.digests  # each read of the field copies it
        for i, key in enumerate(keys[: grant.count]):
            if digest(key, self.blocks[i].data) != digests[i * width : (i + 1) * width]:
                return i
        return grant.count

    def _transfer(self, method: str, ask: messages.Ask, deadline: Deadline) -> messages.Grant:
        session = self._client.session()
        grant = self._client.call(session, method, ask, deadline).result()
        if not grant.count:
            return grant
        data = self.blocks[: grant.count].reshape(-1).data
        try:
            if len(grant.lease) != protocol.LEASE_BYTES:  # both ends would wait for the other
                raise ProtocolError("its lease is not whole")
            if session is not self._session:
                self._connect(session, deadline)
            send(self._connection, grant.lease, deadline)
            self._expect_yes(deadline)
            if not self.shares_memory:
                (send if method == "Put" else receive)(self._connection, data, deadline)
            self._expect_yes(deadline)
        except Exception as error:
            self._connection.close()
            self._allocate()  # a store that wakes up may yet write to the old buffer
            raise session.fail(error) from None
        return grant

    def _expect_yes(self, deadline: Deadline) -> None:
        receive(self._connection, answer := memoryview(bytearray(1)), deadline)
        if answer != YES:
            raise StoreError("the lease has expired")

    def _allocate(self) -> None:
        size, self._file = self.capacity * self._size, -1
        if self._may_share:
            self._file = os.memfd_create("throughline-kv")
            os.ftruncate(self._file, size)
        memory = mmap.mmap(self._file, size, mmap.MAP_SHARED | POPULATE)
        if self._may_share:
            weakref.finalize(memory, os.close, self._file)
        self.blocks: NDArray[np.uint8] = np.frombuffer(memory, np.uint8).reshape(-1, self._size)

    def _connect(self, session: StoreSession, deadline: Deadline) -> None:
        self._connection.close()
        self._session, welcome = session, session.welcome
        if self._may_share and welcome.bulk_name:
            self._connection = socket.socket(socket.AF_UNIX)
            self._connection.settimeout(deadline.left())
            with suppress(ConnectionRefusedError):  # it is on another host
                self._connection.connect(f"\0{welcome.bulk_name}")
                if peers.is_own_user(self._connection):  # anyone can take an abstract name
                    socket.send_fds(self._connection, [YES], [self._file])
                    return
            self._connection.close()
        address = self._client.address.host, welcome.bulk_port
        self._connection = socket.create_connection(address, deadline.left())
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._client.checks_user:
            trust.check_server(*peers.ends_of(self._connection))
