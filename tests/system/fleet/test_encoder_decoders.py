"""An encoder-decoder model behind a gateway: its routes, the router, the store and a handoff."""

import os
import signal

import pytest

from tests.families.encoder_decoders import BOS
from tests.servers import ADMIN, Gateway, wait_for
from tests.system.fleet.streams import FAULTY, KINDS, PLUGIN, Streams, warm_up
from tests.system.fleet.test_handoff import all_on_one
from tests.system.fleet.test_split import SPLIT, SPLITS

BODIES = {name: body | {"echo": False} for name, body in KINDS.items()}
BODIES["several"] = KINDS["greedy"] | {"prompt": ["One", "Two, and longer"], "n": 2}


@pytest.fixture(scope="module")
def alone(tiny):
    with Gateway(tiny("bart"), "--speculative-config=none") as gateway:
        yield gateway.ready()


def test_completions_and_chat(alone):
    asked = {"prompt": "abc", "max_tokens": 5, "temperature": 0, "return_token_ids": True}
    _, first = alone.call("/v1/completions", asked | {"logprobs": 1})
    (choice,) = first["choices"]
    assert choice["prompt_token_ids"] == [BOS, 64, 65, 66, 259]
    assert len(choice["logprobs"]["tokens"]) == 5
    assert first["usage"]["prompt_tokens"] == 5 + 2  # with the decoder's
    _, by_ids = alone.call("/v1/completions", asked | {"prompt": choice["prompt_token_ids"]})
    assert by_ids["usage"]["prompt_tokens_details"]["cached_tokens"] == 5
    chat = asked | {"messages": [{"role": "user", "content": "abc"}]}
    del chat["prompt"]
    for reply in by_ids, alone.call("/v1/chat/completions", chat)[1]:
        assert reply["choices"][0]["token_ids"] == choice["token_ids"]
    for changes, cause in [
        ({"prompt": "a" * 599}, "601 tokens, but this model takes 600"),
        ({"prompt": [301]}, "outside the vocabulary"),
        ({"echo": True, "logprobs": 0}, "goes to its encoder"),
    ]:
        status, reply = alone.call("/v1/completions", asked | changes)
        assert status == 400
        assert cause in reply["error"]["message"]


def test_streams_survive_a_kill_and_inputs_find_their_worker(tiny, alone):
    expected = Streams(alone, BODIES).replies()
    assert not any("error" in reply for reply in expected.values())
    with Gateway(tiny("bart"), "--data-parallel-size=2", FAULTY, ADMIN, env=PLUGIN) as gateway:
        gateway.ready().workers_when_idle(2)
        body = {"prompt": "a" * 300, "max_tokens": 1}

        def cached():
            gateway.workers_when_idle(2)
            usage = gateway.call("/v1/completions", body)[1]["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        assert [cached() for _ in range(3)] == [0, 302, 302]
        for other in gateway.workers_when_idle(2):
            gateway.admin("drain", other["address"])
            warm_up(gateway, BODIES).admin("add", other["address"])
        streams, victim = all_on_one(gateway, BODIES)
        os.kill(victim["pid"], signal.SIGKILL)
        assert streams.replies() == expected
        assert sorted(event["request_id"] for event in gateway.events("handed off")) == sorted(
            BODIES
        )


def test_a_decode_worker_encodes_the_input_again(tiny, alone):
    bodies = {name: BODIES[name] | {"max_tokens": 30} for name in ("sampled", "several")}
    with Gateway(tiny("bart"), *SPLIT, "--prefill-threshold=1", ADMIN) as gateway:
        gateway.ready().workers_when_idle(2)
        assert Streams(gateway, bodies).replies() == Streams(alone, bodies).replies()
        wait_for(lambda: gateway.metrics()[SPLITS] == 2)
        assert gateway.metrics()["throughline_kv_failures_total"] == 0
