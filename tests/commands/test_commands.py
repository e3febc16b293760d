"""The command channel: its bytes, when handlers run, and that a new command is two files."""

import queue
import threading
from importlib import import_module
from pathlib import Path

import msgspec
import numpy as np
import pytest

from llm_engine import LLM, LoRARequest, SamplingParams, commands
from llm_engine.commands.base import handlers
from llm_engine.commands.load_lora import KeepLoras
from llm_engine.worker.loop import EngineLoop
from llm_proto.commands import (
    Command,
    LoadLora,
    LoraLoaded,
    PrefixCacheReset,
    ResetPrefixCache,
    decode_command,
    decode_reply,
    encode_command,
    encode_reply,
)
from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.hub.adapter_files import AdapterFiles
from llm_proto.request import Request
from llm_proto.transport.codec import ProtocolError
from tests.families.checkpoints import save_adapter
from tests.fork_server import UNFORKED
from tests.parallel.ranks import started
from tests.servers import PATIENCE

ADDED = Path(__file__).parent / "added"
PARAMS = SamplingParams(seed=1, max_tokens=24, ignore_eos=True)


@pytest.fixture
def added(monkeypatch):
    """Adds the two files of `added/`, for this process and for its ranks."""
    monkeypatch.syspath_prepend(ADDED)
    monkeypatch.setenv("PYTHONPATH", str(ADDED), prepend=":")
    for name, value in UNFORKED.items():  # only a fresh process runs `sitecustomize`
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(commands, "__path__", [*commands.__path__, str(ADDED / "handlers")])
    handlers.cache_clear()
    yield import_module("added_commands")
    handlers.cache_clear()


class Worker:
    """An engine's loop, driven as the worker's service drives it."""

    def __init__(self, folder):
        self.loop, self._steps = EngineLoop(LLM(folder, enable_lora=True)._engine, 9), queue.Queue()

    def start(self):
        arguments = self._steps.put, lambda changes: None
        threading.Thread(target=self.loop.run, args=arguments, daemon=True).start()
        return self

    def submit(self, number):
        request = Request(number, np.arange(40, dtype=np.int32), PARAMS)
        self.loop.submit([request], [None], 0.0, False, lambda refusal: None)

    def cached_tokens(self):
        """Waits for the one running request to end."""
        while not (last := list(self._steps.get(timeout=PATIENCE))[-1]).finish:
            pass
        return last.cached_tokens


@pytest.mark.parametrize(
    ("command", "reply", "other"),
    [
        (ResetPrefixCache(), PrefixCacheReset(), LoraLoaded()),
        (ResetPrefixCache(""), PrefixCacheReset(), LoraLoaded()),
        (LoadLora("digest", "földer", "main"), LoraLoaded(), PrefixCacheReset()),
    ],
)
def test_a_command_and_its_reply_come_back_whole_or_not_at_all(command, reply, other):
    data = encode_command(command)
    assert decode_command(data) == command
    assert decode_reply(command, encode_reply(reply)) == reply
    for damaged in [data + b"\0", *(data[:size] for size in range(len(data)))]:
        with pytest.raises(ProtocolError):
            decode_command(damaged)
    with pytest.raises(ProtocolError):
        decode_reply(command, encode_reply(other))


def test_a_wrong_field_is_damage_and_an_unknown_command_is_refused():
    for fields in ({"tenant": 3}, {"tenants": "a"}):
        with pytest.raises(ProtocolError, match="no ResetPrefixCache"):
            decode_command(msgspec.msgpack.encode({"type": "ResetPrefixCache"} | fields))
    with pytest.raises(InvalidRequest, match="does not know the command 'Dance'"):
        decode_command(msgspec.msgpack.encode({"type": "Dance", "steps": 3}))
    with pytest.raises(InvalidRequest, match="not valid Unicode"):
        encode_command(LoadLora("digest", "\udc80"))


def test_a_command_may_derive_from_another():
    class ResetHarder(ResetPrefixCache, frozen=True):
        pass

    assert decode_command(encode_command(ResetHarder("a"))) == ResetHarder("a")
    assert decode_reply(ResetHarder(), encode_reply(PrefixCacheReset())) == PrefixCacheReset()


def test_every_command_has_a_handler():
    declared = {kind for kind in Command.__subclasses__() if kind.__module__ == Command.__module__}
    assert {LoadLora, ResetPrefixCache} <= declared <= handlers().keys()


def test_requests_after_a_reset_find_an_empty_cache_though_nobody_waits_for_it(tiny):
    worker, cached = Worker(tiny()).start(), []
    for number, command in enumerate([None, ResetPrefixCache("another"), ResetPrefixCache()]):
        worker.loop.post((queued := threading.Event()).wait)
        if command:
            worker.loop.execute(command).cancel()
        worker.submit(number)
        queued.set()
        cached.append(worker.cached_tokens())
    assert cached == [0, 32, 0]


def test_a_refusal_is_the_futures_and_the_loop_goes_on(tiny, added):
    class Unhandled(Command[LoraLoaded], frozen=True):
        pass

    loop = Worker(tiny()).start().loop
    for command, error, message in [
        (added.Inspect(refusing_rank=0), Unavailable, "^Not now.$"),
        (LoadLora("digest", str(tiny())), InvalidRequest, "not a PEFT adapter"),
        (Unhandled(), InvalidRequest, "does not know the command 'Unhandled'"),
        (KeepLoras([]), InvalidRequest, "does not know the command 'KeepLoras'"),
    ]:
        with pytest.raises(error, match=message):
            loop.execute(command).result(PATIENCE)
    assert loop.execute(ResetPrefixCache()).result(PATIENCE) == PrefixCacheReset()


def test_a_crash_beside_the_steps_fails_the_engine(tiny, monkeypatch):
    loop = Worker(tiny()).loop
    monkeypatch.setattr(loop.engine.adapters, "read", lambda adapter: 1 / 0)
    loop.execute(LoadLora("digest", "folder"))
    with pytest.raises(ZeroDivisionError):
        loop.run(lambda step: None, lambda changes: None)


def test_streams_go_on_while_an_adapter_is_read(tiny, tmp_path, monkeypatch):
    worker, may_read = Worker(tiny()).start(), threading.Event()
    adapter = AdapterFiles(str(save_adapter(tiny(), tmp_path, 0))).adapter
    library, read = worker.loop.engine.adapters, worker.loop.engine.adapters.read
    monkeypatch.setattr(library, "read", lambda given: may_read.wait(PATIENCE) and read(given))
    loading = worker.loop.execute(LoadLora(adapter.digest, adapter.source))
    worker.submit(0)
    worker.cached_tokens()
    assert (loading.done(), library.loaded(adapter)) == (False, None)
    may_read.set()
    assert loading.result(PATIENCE) == LoraLoaded()
    assert library.loaded(adapter).weights.rows


def tokens_around(engine, interrupt):
    """The tokens of three requests. `interrupt` is called after their fifth step."""
    steps = []
    for number in range(3):
        engine.add(Request(number, np.arange(9 + number, dtype=np.int32), PARAMS))
    steps += [engine.step() for _ in range(5)]
    interrupt(steps.append)
    while engine.busy:
        steps.append(engine.step())
    tokens = [token for step in steps for token in step or ()]
    return [[token.id for token in tokens if token.request_id == number] for number in range(3)]


def test_a_new_command_is_two_files_though_all_ranks_take_part(tiny, tmp_path, added):
    with started(tiny(), "pp2", enable_lora=True, max_loras=1) as llm:
        engine = llm._engine

        def interrupt(emit):
            with pytest.raises(Unavailable, match=r"Not now. \(That is on rank 1.\)") as refusal:
                engine.execute(added.Inspect(refusing_rank=1))
            assert (refusal.value.reason, refusal.value.retry_after) == ("slo", 7)
            found = engine.execute(added.Inspect())
            assert (found.threads[1:], found.running) == (["MainThread"], 3)  # it starts the steps
            assert engine.in_flight
            assert engine.execute(added.InspectDrained(), emit).running == 0
            assert not engine.in_flight

        assert tokens_around(engine, interrupt) == tokens_around(engine, lambda emit: None)

        # The command shows that rank 1 lets go of the adapters that rank 0 has evicted.
        folders = [save_adapter(tiny(), tmp_path / str(i), i) for i in range(4)]
        for folder in folders:
            engine.load_adapter(AdapterFiles(str(folder)).adapter)
        kept = sorted(AdapterFiles(str(folder)).adapter.digest for folder in folders[2:])
        assert engine.execute(added.Inspect()).adapters == [kept, kept]
        loras = [LoRARequest("lora", 1, folder) for folder in folders]
        results = llm.generate([[1, 2]] * 4, PARAMS, lora_request=loras, use_tqdm=False)
        assert len({tuple(result.outputs[0].token_ids) for result in results}) == 4
