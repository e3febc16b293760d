"""A client of a store, whose blocks' keys and contents follow from their numbers."""

import hashlib
import socket
import subprocess
from contextlib import closing, contextmanager

import numpy as np

from llm_kvstore.bulk_client import BulkChannel
from llm_kvstore.client import StoreClient
from llm_kvstore.protocol import Deadline, messages
from llm_proto.transport.addresses import Address
from tests.servers import PATIENCE, free_port, program

SIZE = 2**16


def keys(numbers):
    return [hashlib.sha256(str(number).encode()).digest() for number in numbers]


def content(number, size=SIZE):
    return np.resize(np.frombuffer(hashlib.shake_128(b"%d" % number).digest(999), np.uint8), size)


class User:
    def __init__(self, client, size, share_memory):
        self.client, self._size = client, size
        self.channel = BulkChannel(client, size, share_memory)

    def put(self, numbers, seconds=PATIENCE):
        for row, number in enumerate(numbers):
            self.channel.blocks[row] = content(number, self._size)
        return self.channel.put(keys(numbers), Deadline(seconds))

    def get(self, numbers, seconds=PATIENCE):
        self.channel.blocks[: len(numbers)] = 0
        count = self.channel.get(keys(numbers), Deadline(seconds))
        for row, number in enumerate(numbers[:count]):
            assert np.array_equal(self.channel.blocks[row], content(number, self._size))
        return count

    def lookup(self, numbers):
        return self.client.lookup(keys(numbers), Deadline(PATIENCE)).result().count

    def ask(self, method, numbers, **fields):
        ask = messages.Ask(keys=b"".join(keys(numbers)), **{"size": self._size} | fields)
        return self.client.call(self.client.session(), method, ask, Deadline(PATIENCE)).result()

    def claim(self, lease):
        """The store's answer, and the connection."""
        port = self.client.session().welcome.bulk_port
        connection = socket.create_connection(("127.0.0.1", port), PATIENCE)
        connection.sendall(lease)
        return connection.recv(1), connection


@contextmanager
def using(store, size=SIZE, share_memory=True, token=None):
    with store, closing(StoreClient(Address.parse(store.address), token)) as client:
        client.wait_for_attempt()
        assert client.is_up
        user = User(client, size, share_memory)
        user.store = store
        yield user
        assert "Traceback" not in store.log


@contextmanager
def valkey_server():
    """Gives its process and its URL."""
    port = free_port()
    command = [program("valkey-server", "redis-server"), "--port", str(port), "--save", ""]
    with subprocess.Popen([*command, "--bind", "127.0.0.1"], stdout=subprocess.PIPE) as server:
        try:
            next(line for line in server.stdout if b"eady to accept" in line)
            yield server, f"valkey://127.0.0.1:{port}"
        finally:
            server.kill()
