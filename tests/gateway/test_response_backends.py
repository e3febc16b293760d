"""Every backend of the response store behaves alike, and the stored format stays readable."""

import contextlib
import math
import socket
import sqlite3
import threading
import time
import uuid
from pathlib import Path

import pytest
import valkey

from llm_gateway.dialects.responses.history import Exchange
from llm_gateway.dialects.responses.translation import InputOptions
from llm_gateway.service.storage import sqlite
from llm_gateway.service.storage.backend import RecordTooLarge
from llm_gateway.service.storage.conversations import Conversations
from llm_gateway.service.storage.ids import NotStored
from llm_gateway.service.storage.location import find_backend
from llm_gateway.service.storage.piped import PipedBackend, serve_pipe
from llm_gateway.service.storage.responses import Responses
from llm_gateway.service.storage.sqlite import SqliteBackend
from llm_gateway.service.storage.tenant_records import TenantRecords
from llm_gateway.service.storage.valkey import ValkeyBackend
from llm_gateway.settings import GatewaySettings
from llm_proto import InvalidRequest
from llm_proto.errors import SetupError
from tests.kvstore.users import valkey_server

MIB, DAY = 2**20, 86400
VERSION_1 = Path(__file__).with_name("responses_v1.sql")


@pytest.fixture(scope="module")
def valkey_url():
    with valkey_server() as (_, url):
        yield url


@contextlib.contextmanager
def piped(backend):
    ours, theirs = socket.socketpair()
    (server := threading.Thread(target=serve_pipe, args=(backend, theirs))).start()
    with ours:
        yield PipedBackend(ours)
    server.join()


@pytest.fixture
def memory():
    with contextlib.closing(SqliteBackend(None, MIB, DAY)) as backend:
        yield backend


@pytest.fixture(params=["memory", "file", "piped", "valkey"])
def backend(request, memory, tmp_path):
    if request.param == "valkey":
        with valkey.Valkey.from_url(url := request.getfixturevalue("valkey_url")) as server:
            server.flushall()
        yield ValkeyBackend(url, DAY)
    elif request.param == "file":
        with contextlib.closing(SqliteBackend(tmp_path / "a.db", MIB, DAY)) as opened:
            yield opened
    else:
        with piped(memory) as other:
            yield other if request.param == "piped" else memory


def there(backend, owner, keys):
    return [key for key, parts in zip(keys, backend.read(owner, keys, 0, 0), strict=True) if parts]


def test_a_record_is_a_list_that_only_its_owner_can_read_or_change(backend):
    backend.create("me", "k", [b"a", b"b" * 300_000])
    for owner, key, is_found in ("you", "k", False), ("me", "other", False), ("me", "k", True):
        assert backend.append(owner, key, [b"c", b"d"]) == is_found
        assert backend.replace_first(owner, key, b"z") == is_found
        assert backend.remove(owner, key, b"c") == is_found
    assert not backend.remove("me", "k", b"c")
    assert not backend.delete("you", "k")
    assert backend.read("you", ["k"], 0, -1) == [[]]
    assert backend.read("me", ["other", "k"], 0, -1) == [[], [b"z", b"b" * 300_000, b"d"]]
    assert backend.read("me", ["k"], 2, 2) == [[b"d"]]
    assert (backend.delete("me", "k"), backend.delete("me", "k")) == (True, False)
    assert backend.read("me", ["k"], 0, -1) == [[]]


def test_appends_from_many_threads_stay_whole(backend):
    def append(name):
        for _ in range(20):
            backend.append("me", "k", [name, name])

    backend.create("me", "k", [b"head"])
    threads = [threading.Thread(target=append, args=[bytes([i])]) for i in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    (parts,) = backend.read("me", ["k"], 1, -1)
    assert (len(parts), parts[::2]) == (160, parts[1::2])


def test_a_record_expires_a_day_after_its_last_use(memory, monkeypatch):
    def after(days):
        monkeypatch.setattr(sqlite.time, "time", lambda: start + days * DAY)

    start = time.time()
    for key in "ab":
        memory.create("me", key, [b"x"])
    after(0.9)
    assert there(memory, "me", ["a"])
    after(1.1)
    assert there(memory, "me", ["a", "b"]) == ["a"]
    after(2.2)
    assert not memory.append("me", "a", [b"y"])


def test_valkey_is_told_the_expiry_at_each_use(valkey_url):
    ValkeyBackend(valkey_url, 100).create("ttl", "k", [b"x"])
    with valkey.Valkey.from_url(valkey_url) as server:
        (name,) = server.keys("*:ttl:*")
        assert 0 < server.ttl(name) <= 100
        ValkeyBackend(valkey_url, DAY).read("ttl", ["k"], 0, 0)
        assert server.ttl(name) > 100


def test_a_full_store_evicts_the_least_used_of_the_key_that_holds_the_most(memory):
    memory.create("quiet", "old", [bytes(50_000)])
    keys = list(map(str, range(60)))
    for key in keys:
        memory.create("busy", key, [bytes(50_000)])
        assert there(memory, "busy", ["0"])
    kept = there(memory, "busy", keys)
    assert kept == ["0", *keys[1 - len(kept) :]]
    assert 0.8 * MIB < 50_000 * (len(kept) + 1) <= MIB
    assert there(memory, "quiet", ["old"])


@pytest.mark.parametrize("size", [MIB - 100, 2 * MIB])
def test_a_record_that_can_never_fit_evicts_nothing(memory, size):
    memory.create("me", "small", [b"x"])
    with piped(memory) as backend, pytest.raises(RecordTooLarge):
        backend.create("me", "large", [bytes(size)])
    assert there(memory, "me", ["small", "large"]) == ["small"]


def records(backend, most_bytes=MIB):
    return TenantRecords(backend, "me", 0, most_bytes)


def answer(backend, question, **link):
    """Store a turn as the gateway does, and return its id."""
    history, items = Responses(records(backend)).recall(InputOptions(input=question, **link))
    key = uuid.uuid4().hex
    content = [{"type": "output_text", "text": f"Not {question}"}]
    output = [{"id": f"msg_{key}0", "type": "message", "role": "assistant", "content": content}]
    reply = {"id": f"resp_{key}", "store": True, "output": output}
    Responses(records(backend)).keep(Exchange(history, items, reply))
    return reply["id"]


def texts(items):
    return [item["content"][0]["text"] for item in items]


def recalled(backend, most_bytes=MIB, **link):
    return Responses(records(backend, most_bytes)).recall(InputOptions(**link))[0].items


def test_a_long_chain_takes_linear_space_and_says_which_link_is_gone(backend):
    questions, chain = [f"{i:03} {'word ' * 50}" for i in range(100)], [None]
    for question in questions:
        chain.append(answer(backend, question, previous_response_id=chain[-1]))
    whole = [text for question in questions for text in (question, f"Not {question}")]
    assert texts(recalled(backend, previous_response_id=chain[-1])) == whole
    sizes = [sum(map(len, parts)) for parts in backend.read("me", chain[40:], 0, -1)]
    assert len(set(sizes)) == 1
    with pytest.raises(InvalidRequest, match="over the limit of 50,000 bytes"):
        recalled(backend, 50_000, previous_response_id=chain[-1])
    Responses(records(backend)).delete(chain[3])
    with pytest.raises(NotStored, match=f"follows '{chain[3]}', which has expired or been deleted"):
        recalled(backend, previous_response_id=chain[-1])
    assert texts(recalled(backend, previous_response_id=chain[2])) == whole[:4]


def test_references_cannot_make_a_request_larger_than_a_body(memory):
    name = answer(memory, "a" * 100_000).replace("resp", "msg") + "0"
    with pytest.raises(InvalidRequest, match="over the limit"):
        recalled(memory, input=[{"type": "item_reference", "id": name}] * 11)


def opened(place):
    return find_backend(GatewaySettings(response_store=place), 1)(0)


def test_a_file_is_private_and_keeps_nothing_that_was_deleted(tmp_path):
    (path := tmp_path / "a.db").touch()
    path.chmod(0o644)
    for name in ("a.db", "new.db"):
        with contextlib.closing(opened(f"sqlite:{tmp_path / name}")) as backend:
            backend.create("me", "kept", [b"public"])
            backend.create("me", "k", [b"hush" * 9000])
            assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
            assert len(list(tmp_path.glob(f"{name}*"))) == 3
            backend.delete("me", "k")
    assert (b"public" in path.read_bytes(), b"hush" in path.read_bytes()) == (True, False)


def restored(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_a_file_of_version_1_is_read(tmp_path):
    path = restored(tmp_path / "a.db", VERSION_1.read_text())
    with contextlib.closing(SqliteBackend(path, MIB, math.inf)) as backend:
        conversation, last = f"conv_{'1' * 32}", f"resp_{'3' * 32}"
        assert Conversations(records(backend)).get(conversation)["metadata"] == {"a": "b"}
        newer = answer(backend, "C", previous_response_id=last)
        said = texts(recalled(backend, previous_response_id=newer))
        assert said == ["Hi", "A", "Not A", "B", "Not B", "C", "Not C"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("PRAGMA user_version = 2;", "its format has version 2, and this gateway reads only 1"),
        ("PRAGMA application_id = 0;", "another program's database"),
    ],
)
def test_a_file_of_another_format_is_refused_and_left_alone(tmp_path, script, cause):
    path = restored(tmp_path / "a.db", VERSION_1.read_text() + script)
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(SetupError, match=cause):
        opened(f"sqlite:{path}")
    assert (path.read_bytes(), path.stat().st_mode) == before


def test_a_place_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    (tmp_path / "notes").write_text("These are no database. " * 99)
    for place, cause in [
        (f"sqlite:{tmp_path}/notes", "not a database"),
        (f"sqlite:{tmp_path}/missing/a.db", "No such file"),
        (f"sqlite:{tmp_path}", "Is a directory"),
        ("http://:hush@127.0.0.1", "write memory, none, sqlite:PATH"),
    ]:
        with pytest.raises(SetupError, match=cause) as caught:
            opened(place)
        assert "hush" not in str(caught.value)
