"""Damage to a store's messages, files or values costs at most a miss, and never gives wrong KV."""

import asyncio
import os
import socket
import socketserver
import threading
from contextlib import closing, suppress

import pytest
import valkey
from grpclib import Status
from grpclib.client import Channel

from llm_kvstore import client, protocol
from llm_kvstore import store as stores
from llm_kvstore.bulk import BulkServer
from llm_kvstore.client import StoreClient, StoreError
from llm_kvstore.disk import DiskTier
from llm_kvstore.memory import MemoryTier
from llm_kvstore.protocol import messages
from llm_kvstore.service import MESSAGE_BYTES, StoreService
from llm_kvstore.valkey_tier import ValkeyTier
from llm_proto.observability.traces import Tracer
from llm_proto.transport import channel, codec
from llm_proto.transport.addresses import Address
from tests.damage import REFUSALS, Raw, damage, mangle, seeded, spoiled, status_of
from tests.kvstore.users import User, content, keys, using, valkey_server
from tests.servers import PATIENCE, Store, wait_for

SIZE = 100


def digests(numbers):
    return [protocol.digest(*keys([n]), content(n, SIZE).data) for n in numbers]


@pytest.fixture(scope="module")
def shared_user(tmp_path_factory):
    flags = "--memory=2MiB", "--lease-timeout=1", "--dir", tmp_path_factory.mktemp("store")
    with using(Store(*flags), SIZE) as user:
        yield user


@pytest.fixture
def user(shared_user):
    """Afterwards no lease is left to hold memory, and the store serves as before."""
    yield shared_user
    everything = {"size": 2**21 - 4096, "digests": bytes(16)}
    wait_for(lambda: shared_user.ask("Put", [0], **everything).count)
    wait_for(lambda: shared_user.put([7, 8]) == 2)
    assert shared_user.get([7, 8]) == 2


def test_damaged_calls_are_served_or_refused(user):
    caller, seen = messages.Caller(nonce=b"nonce", proof=b"proof"), set()
    ask = messages.Ask(
        caller=caller,
        keys=b"".join(keys([1, 2])),
        size=SIZE,
        digests=b"".join(digests([1, 2])),
        traceparent="00-1",
    )
    calls = {"Greet": caller, "Open": caller, "Lookup": ask, "Get": ask, "Put": ask}
    user.put([1, 2])

    async def send(method, data):
        async with Channel(*user.client.address, codec=Raw()) as connection:
            return await status_of(connection, protocol.ROUTE + method, data)

    @seeded(200)
    def check(random):
        method = random.choice([*calls])
        status = asyncio.run(send(method, spoiled(random, calls[method])))
        assert status in {Status.OK, *REFUSALS}
        seen.add((method, status))

    check()
    assert seen >= {(m, status) for m in calls for status in (Status.OK, Status.INVALID_ARGUMENT)}


def test_damage_on_the_bulk_path_stores_nothing_wrong(user):
    welcome, numbers = user.client.session().welcome, iter(range(100, 10**6))

    def connect(is_local):
        if not is_local:
            return socket.create_connection(("127.0.0.1", welcome.bulk_port), PATIENCE)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(f"\0{welcome.bulk_name}")
        return connection

    @seeded(100)
    def check(random):
        number, is_local = next(numbers), bool(welcome.bulk_name) and random.random() < 0.4
        lease = user.ask("Put", [number], digests=digests([number])[0]).lease
        block = content(number, SIZE).tobytes()
        with connect(is_local) as connection, suppress(ConnectionError):
            if is_local:  # the memory is damaged, or is none at all
                file = os.memfd_create("test")
                os.write(file, mangle(random, block))
                given = random.choice([[file], [file], [], [file, file]])
                socket.send_fds(connection, [protocol.YES], given)
                os.close(file)
            connection.sendall(lease if is_local else mangle(random, lease + block))
            with suppress(OSError):  # the store may have hung up already
                connection.shutdown(socket.SHUT_WR)
            while connection.recv(999):
                pass
        user.get([number])  # it compares what it gets

    check()
    assert user.store.count("damaged", "memory") > 10


class Garbler(codec.Codec):
    """It damages the next reply that grants something, and the greeting after it."""

    random = None

    def encode(self, message, kind):
        if (random := self.random) is None or kind is messages.Welcome or not message.ByteSize():
            return super().encode(message, kind)
        self.random = random if kind is messages.Grant and random.random() < 0.3 else None
        return damage(random, message)


@pytest.mark.parametrize("share_memory", [True, False])
def test_a_client_takes_nothing_wrong_from_a_damaged_store(share_memory, monkeypatch):
    monkeypatch.setattr(client, "_PING_SECONDS", 0.01)
    store, garbler, outcomes = stores.Store(MemoryTier(2**24), [], 1), Garbler(), set()
    service = StoreService(
        store, BulkServer(store, Address("127.0.0.1", 0).listen()), "a", Tracer()
    )
    listener, is_over = Address("127.0.0.1", 0).listen(), threading.Event()
    address = Address.of(listener)

    async def serve():
        async with channel.GuardedServer([service], MESSAGE_BYTES) as server:
            server._codec = garbler
            await server.start(sock=listener)
            await asyncio.to_thread(is_over.wait)

    @seeded(40)
    def check(random):
        wait_for(lambda: user.client.is_up)
        garbler.random = random
        try:
            count = random.choice([user.get, user.get, user.put])([1, 2, 3], seconds=0.3)
            outcomes.add(count == 3)
        except StoreError:
            outcomes.add(StoreError)

    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
    try:
        with closing(StoreClient(address, "a")) as own:
            user = User(own, SIZE, share_memory)
            wait_for(lambda: own.is_up)
            user.put([1, 2, 3])
            check()
            garbler.random = None
            assert wait_for(lambda: whole(user)) == 3
    finally:
        is_over.set()
    assert {False, StoreError} <= outcomes


def whole(user):
    with suppress(StoreError):
        return user.get([1, 2, 3])


def write(tier, number):
    block = MemoryTier(2**20).allocate(*keys([number]), SIZE)
    block.data[:], block.digest = content(number, SIZE).tobytes(), digests([number])[0]
    tier.write(block)


def read(store, number):
    """Whether it is there. If so, it is right."""
    with store.using(store.get(keys([number]), SIZE).id) as lease:
        assert lease is None or lease.blocks[0].data[:] == content(number, SIZE).tobytes()
        return lease is not None


def check_damaged_blocks(tier, load, save):
    """`load` and `save` reach the stored bytes of a key."""
    store, numbers = stores.Store(MemoryTier(3 * 4096), [tier], 1), iter(range(10**6))

    @seeded(150)
    def check(random):
        good, bad = next(numbers), next(numbers)
        for number in (good, bad):
            write(tier, number)
        original, other = map(load, keys([bad, good]))
        save(*keys([bad]), changed := random.choice([*[mangle(random, original)] * 5, other, b""]))
        if not (read(store, bad) and changed[:16] == original[:16]):
            assert store.lookup(keys([bad])) == 0  # so that it is saved anew
        assert read(store, good)

    check()
    assert store.counts["damaged", tier.name] > 100


def test_a_damaged_file_is_a_miss(tmp_path):
    def path(key):
        return tmp_path / "blocks" / key.hex()

    disk = DiskTier(tmp_path, 2**20)
    check_damaged_blocks(disk, lambda k: path(k).read_bytes(), lambda k, v: path(k).write_bytes(v))


def test_a_damaged_value_is_a_miss():
    with valkey_server() as (_, url), valkey.Valkey.from_url(url) as server:
        name = b"throughline:1:".__add__
        tier = ValkeyTier(url, 99)
        check_damaged_blocks(
            tier, lambda k: server.get(name(k)), lambda k, v: server.set(name(k), v)
        )
        server.rpush(name(*keys([-1])), "a list")
        assert not read(stores.Store(MemoryTier(2**20), [tier], 1), -1)


def test_what_is_no_file_in_the_folder_is_passed_over(tmp_path):
    first = DiskTier(tmp_path, 2**20)
    write(first, 0)
    os.close(first._claim)
    folder, pipe, link = (tmp_path / "blocks" / key.hex() for key in keys([1, 2, 3]))
    folder.mkdir()
    os.mkfifo(pipe)
    link.symlink_to(tmp_path / "nothing")
    store = stores.Store(MemoryTier(2**20), [DiskTier(tmp_path, 2**20)], 1)
    assert [read(store, number) for number in range(4)] == [True, False, False, False]


@pytest.mark.parametrize("reply", [b"$many\r\n", b":5\r\n", b"HTTP/1.1 400 Bad Request\r\n"])
def test_a_server_that_is_no_valkey_is_a_miss(reply):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                for line in self.rfile:
                    self.wfile.write(reply if line.startswith(b"*") else b"")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        tier = ValkeyTier(f"valkey://{Address.of(server.socket)}", 99)
        assert not read(stores.Store(MemoryTier(2**20), [tier], 1), 1)
        server.shutdown()
