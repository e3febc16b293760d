"""With no token, a worker, a store and ranks deal only with their own user, in both directions."""

import asyncio
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from grpclib import GRPCError
from torch.distributed import FileStore

from llm_engine.parallel import partition
from llm_engine.parallel.control import rendezvous
from llm_engine.parallel.control.worker import WorkerControl
from llm_engine.parallel.processes import RankLaunchArgs
from llm_engine.worker.joining import find_node
from llm_engine.worker.settings import WorkerSettings
from llm_gateway.fleet.dial import WorkerDialer, WorkerRefused
from llm_kvstore import protocol
from llm_kvstore.client import StoreClient, StoreError
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings, TelemetrySettings
from llm_proto.transport import peers, trust
from llm_proto.transport.addresses import Address
from tests.kvstore.users import User, using
from tests.parallel.ranks import started
from tests.servers import PATIENCE, Store, Worker, connect, free_port, wait_for
from tests.strangers import STRANGER, require_root, stranger_before

_LISTEN = """
import os, socket, sys
os.setuid(int(sys.argv[1]))
socket.socket(fileno=int(sys.argv[2])).listen()
"""


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_user_at_each_end_is_known_until_it_closes(host):
    try:
        listener = Address(host, 0).listen()
    except SetupError:
        pytest.skip(f"this machine has no {host}")
    with listener, socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as client:
        client.connect(listener.getsockname())
        assert peers.is_own_user(client)  # though it has not been accepted
        with listener.accept()[0] as served:
            assert peers.is_own_user(served)
            ends = peers.ends_of(served)
            client.close()  # the kernel may now list it as root's
            assert peers.user_at(*ends) is None


def test_a_system_that_does_not_tell_needs_a_token(monkeypatch):
    monkeypatch.setattr(peers, "_TABLES", [Path("/nothing")])
    trust.listen("127.0.0.1:0", is_guarded=True).close()
    with pytest.raises(SetupError, match=trust.TOKEN_VARIABLE):
        trust.listen("127.0.0.1:0", is_guarded=False)
    with pytest.raises(trust.Untrusted, match="does not tell"):
        trust.check_server(peers.SocketEnd.of("127.0.0.1", 1), peers.SocketEnd.of("127.0.0.1", 2))


async def welcome_of(address):
    async with connect(str(address)) as stream:
        return (await stream.recv_message()).welcome


async def dial(address):
    async with WorkerDialer(address, None).connect(PATIENCE) as (_, welcome):
        return welcome


def test_a_worker_and_its_ranks_and_a_gateway_refuse_another_user(tiny):
    flags = "-tp=2", "--nnodes=2"
    master = Address("127.0.0.1", free_port())

    def first_byte(address):
        with suppress(ConnectionError), socket.create_connection(address, PATIENCE) as connection:
            return connection.recv(1)
        return b""

    with (
        stranger_before(master) as false_master,
        Worker(tiny(), *flags, f"--master-port={master.port}") as worker,
    ):
        wait_for(lambda: first_byte(master))
        assert first_byte(false_master) == b""
        engine = EngineSettings(tensor_parallel_size=2)
        node = find_node(WorkerSettings(nnodes=2, node_rank=1), engine, TelemetrySettings())
        with pytest.raises(SetupError, match=f"uid {STRANGER}"):
            WorkerControl(RankLaunchArgs("", engine, node, 1), print)._connect(false_master)
        with (
            Worker(tiny(), *flags, "--node-rank=1", f"--master-port={master.port}"),
            stranger_before(worker.address) as false_worker,
        ):
            assert asyncio.run(dial(Address.parse(worker.address))).vocab_size
            with pytest.raises(GRPCError, match="serves only its own user"):
                asyncio.run(welcome_of(false_worker))
            with pytest.raises(WorkerRefused, match=rf"another user \(uid {STRANGER}\)"):
                asyncio.run(dial(false_worker))


def test_the_ranks_of_one_machine_meet_at_no_port_and_check_who_has_connected(tiny, monkeypatch):
    checked, check = [], rendezvous.refusing_other_users
    monkeypatch.setattr(partition, "refusing_other_users", lambda: checked.append(1) or check())
    with started(tiny(), "tp2") as llm:
        assert isinstance(llm._engine.executor.control.store, FileStore)
    assert checked


def test_ranks_do_not_start_with_another_user_at_their_port():
    def form(stack):
        with rendezvous.refusing_other_users():
            listener = stack.enter_context(Address("127.0.0.1", 0).listen())
            address = stack.enter_context(stranger_before(Address.of(listener)))
            stack.enter_context(socket.create_connection(address))
            stack.enter_context(listener.accept()[0])

    with ExitStack() as stack, pytest.raises(SetupError, match=f"uid {STRANGER}"):
        form(stack)


@pytest.fixture
def causes(monkeypatch):
    """Why a store's clients have given up."""
    causes = []
    monkeypatch.setattr("llm_kvstore.client.log.warning", lambda _, **f: causes.append(f["cause"]))
    return causes


@pytest.mark.parametrize(
    ("trusts_anyone", "cause"), [(True, "serves only its own user"), (False, f"uid {STRANGER}")]
)
def test_a_store_and_its_client_refuse_another_user(trusts_anyone, cause, causes):
    with (
        Store() as store,
        stranger_before(store.address) as address,
        closing(StoreClient(address, None, trusts_anyone)) as client,
    ):
        assert cause in wait_for(lambda: causes)[0]
        assert not client.is_up


def test_both_ends_of_the_bulk_path_refuse_another_user():
    with using(Store(), share_memory=False) as user:
        welcome = user.client.session().welcome
        with stranger_before(f"127.0.0.1:{welcome.bulk_port}") as address:
            lease = user.ask("Put", [1], digests=bytes(16)).lease
            with socket.create_connection(address, PATIENCE) as connection:
                connection.sendall(lease)
                assert connection.recv(1) == b""
            answer, connection = user.claim(lease)
            connection.close()
            assert answer == protocol.YES
            welcome.bulk_port = address.port
            with pytest.raises(StoreError, match=f"uid {STRANGER}"):
                user.put([2])


def test_memory_is_not_shared_with_another_users_socket():
    require_root()
    with using(Store()) as user, socket.socket(socket.AF_UNIX) as squatter:
        welcome = user.client.session().welcome
        welcome.bulk_name += "-taken"
        squatter.bind(f"\0{welcome.bulk_name}")
        # A socket is the user's who listened on it.
        subprocess.run(
            [sys.executable, "-S", "-c", _LISTEN, str(STRANGER), str(squatter.fileno())],
            pass_fds=[squatter.fileno()],
            check=True,
        )
        assert (user.put([1]), user.get([1]), user.channel.shares_memory) == (1, 1, False)
        with squatter.accept()[0] as connection:
            assert socket.recv_fds(connection, 1, 1)[:2] == (b"", [])


@pytest.mark.parametrize(
    ("flag", "token"), [("--allow-unauthenticated", None), ("--worker-token=a", "a")]
)
def test_a_token_or_the_flag_lets_another_user_in(flag, token):
    with (
        Store(flag) as store,
        stranger_before(store.address) as address,
        closing(StoreClient(address, token, trusts_anyone=token is None)) as client,
    ):
        wait_for(lambda: client.is_up)
        welcome, user = client.session().welcome, User(client, 100, share_memory=False)
        with stranger_before(f"127.0.0.1:{welcome.bulk_port}") as bulk:
            welcome.bulk_port = bulk.port
            assert (user.put([1]), user.get([1])) == (1, 1)
