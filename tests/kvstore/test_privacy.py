"""Others can neither read a store's folder, nor give it blocks through that or Valkey."""

import os
from contextlib import closing

import pytest
import valkey

from llm_kvstore import client, protocol
from llm_kvstore import store as stores
from llm_kvstore.client import StoreError
from llm_kvstore.disk import DiskTier
from llm_kvstore.memory import MemoryTier
from llm_kvstore.valkey_tier import ValkeyTier
from llm_proto.errors import SetupError
from llm_proto.transport.addresses import Address
from tests.kvstore.test_damage import SIZE, read, write
from tests.kvstore.users import content, keys, using, valkey_server
from tests.servers import Store, wait_for
from tests.strangers import STRANGER, require_root


def store_of(tier):
    return stores.Store(MemoryTier(2**20), [tier], 1)


def value_of(key, data):
    return protocol.digest(key, data) + data


def open_folder(folder, numbers):
    """A folder of format 1 that anyone can read and write. Returns its blocks' files."""
    (folder / "FORMAT").write_text("throughline kvstore 1\n")
    (folder / "blocks").mkdir()
    files = [folder / "blocks" / key.hex() for key in keys(numbers)]
    for number, file in zip(numbers, files, strict=True):
        file.write_bytes(value_of(*keys([number]), content(number, SIZE).tobytes()))
        file.chmod(0o666)
    for each in (folder, folder / "blocks"):
        each.chmod(0o777)
    return files


@pytest.mark.parametrize("old", [[], [1, 2]])
def test_blocks_are_private_whatever_the_folder_and_the_umask(tmp_path, old):
    tmp_path.chmod(0o755)
    if old:
        open_folder(tmp_path, old)
    umask = os.umask(0)
    try:
        write(disk := DiskTier(tmp_path, 2**20), 3)
    finally:
        os.umask(umask)
    modes = [path.stat().st_mode & 0o777 for path in sorted(tmp_path.glob("blocks*/**/*"))]
    assert ((tmp_path / "blocks").stat().st_mode & 0o777, modes) == (
        0o700,
        [0o600] * len([*old, 3]),
    )
    assert all(read(store_of(disk), number) for number in [*old, 3])


def test_blocks_do_not_go_to_a_folder_that_takes_the_place_of_theirs(tmp_path):
    disk = DiskTier(tmp_path, 2**20)
    (tmp_path / "blocks").rename(tmp_path / "moved")
    (tmp_path / "blocks").mkdir()
    write(disk, 1)
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["moved"]


def test_another_users_block_is_not_read(tmp_path):
    require_root()
    os.chown(open_folder(tmp_path, [1, 2])[0], STRANGER, -1)
    store = store_of(DiskTier(tmp_path, 2**20))
    assert [read(store, number) for number in (1, 2)] == [False, True]


@pytest.mark.parametrize("is_link", [False, True])
def test_another_users_folder_is_refused(tmp_path, is_link):
    require_root()
    open_folder(tmp_path, [])
    if is_link:
        (tmp_path / "blocks").symlink_to((tmp_path / "blocks").rename(tmp_path / "elsewhere"))
    os.chown(tmp_path / "blocks", STRANGER, -1, follow_symlinks=False)
    with pytest.raises(SetupError, match="another user"):
        DiskTier(tmp_path, 2**20)


def test_a_writer_to_valkey_cannot_change_a_block_without_the_token():
    with valkey_server() as (_, url), valkey.Valkey.from_url(url) as server:
        tier, (key,) = ValkeyTier(url, 99, "token"), keys([1])
        write(tier, 1)
        (name,) = server.keys()
        assert not read(store_of(ValkeyTier(url, 99, "another")), 1)
        assert read(store_of(ValkeyTier(url, 99, "token")), 1)
        signature, forged = server.get(name)[-32:], value_of(key, bytes(SIZE))
        write(tier, 2)
        (other,) = set(server.keys()) - {name}
        for value in (forged, forged + signature, server.get(other)):
            for each in (name, b"throughline:1:" + key):
                server.set(each, value)
            assert not read(store := store_of(tier), 1)
            assert store.counts["damaged", "valkey"] == 1


def test_what_takes_a_dead_stores_port_gets_no_call_of_its_session(monkeypatch):
    monkeypatch.setattr(client, "_PING_SECONDS", 999)
    with using(Store("--worker-token=a"), token="a") as user:
        user.store.process.kill()
        user.store.process.wait()
        with closing(Address.parse(user.store.address).listen()) as squatter:
            connection = user.client.session().connection
            wait_for(lambda: not connection._connected)
            with pytest.raises(StoreError, match="closed the connection"):
                user.put([1], seconds=5)
            squatter.setblocking(False)
            with pytest.raises(BlockingIOError):
                squatter.accept()
