"""Whoever leaves, client or gateway, takes its requests with it."""

import asyncio
import json
import socket

import numpy as np
import pytest
from grpclib import GRPCError

from llm_proto import SamplingParams, wire
from llm_proto.request import Request
from llm_proto.wire import messages
from tests.models import SMOL
from tests.servers import Gateway, connect, wait_for

ENDLESS = {"prompt": "Once", "max_tokens": 6000, "ignore_eos": True}
FAR_SHORT_OF_THE_END = 1000  # steps


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_blocks(gateway, worker, stream):
    connection = gateway.send("/v1/completions", ENDLESS | {"stream": stream, "n": 2})
    busy = worker.stats_when(lambda beat: beat.running == 2)
    assert busy.free_blocks < busy.total_blocks
    connection.close()
    assert worker.stats_when_idle().steps - busy.steps < FAR_SHORT_OF_THE_END


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("after", [b"", b"\r\n"])
def test_a_client_that_leaves_before_any_reply_is_abandoned(gateway, worker, stream, after):
    start, body = len(gateway.log), json.dumps(ENDLESS | {"stream": stream}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(gateway.address) as client:
        client.sendall(head % len(body) + body + after)
    (line,) = wait_for(lambda: gateway.events("request", start))
    assert line["outcome"] == "abandoned"
    assert line.get("output_tokens", 0) < FAR_SHORT_OF_THE_END
    worker.stats_when_idle()


def test_a_client_that_leaves_the_queue_never_runs(gateway, worker):
    first = gateway.send("/v1/completions", ENDLESS | {"n": 4})
    worker.stats_when(lambda beat: beat.running == 4)
    second = gateway.send("/v1/completions", ENDLESS | {"n": 4})  # a smaller one would get a slot
    busy = worker.stats_when(lambda beat: beat.waiting == 4)
    second.close()
    after = worker.stats_when(lambda beat: beat.waiting == 0)
    first.close()
    assert (after.running, after.steps - busy.steps < FAR_SHORT_OF_THE_END) == (4, True)
    worker.stats_when_idle()


def test_gateways_share_a_worker_and_a_killed_one_takes_only_its_own(gateway, worker):
    options = {"model": SMOL, "prompt": "1, 2,", "temperature": 0, "max_tokens": 100}
    create = gateway.client().completions.create
    with Gateway(SMOL, "--worker", worker.address) as other:
        connection = other.ready().send("/v1/completions", ENDLESS | {"logprobs": 2})
        busy = worker.stats_when(lambda beat: beat.running == 1)
        stream = create(**options, stream=True)
        text = next(stream).choices[0].text
    connection.close()
    assert text + "".join(c.choices[0].text for c in stream) == create(**options).choices[0].text
    assert worker.stats_when_idle().steps - busy.steps < FAR_SHORT_OF_THE_END


def test_a_worker_checks_requests_for_itself(worker):
    good = Request(1, np.int32([5]), SamplingParams())
    bad = Request(2, np.int32([10**6]), SamplingParams())

    async def rejection(*requests):
        async with connect(worker.address) as stream:
            submit = wire.encode_submit(requests)
            await stream.send_message(messages.GatewayMessage(submit=submit))
            while not (reply := await stream.recv_message()).HasField("verdict"):
                pass
        return reply.verdict.rejection

    before = worker.stats_when_idle()
    assert asyncio.run(rejection(good, bad)).field == "prompt"
    assert "already in use" in asyncio.run(rejection(good, good)).message
    assert worker.stats_when_idle() == before


def test_a_worker_refuses_another_protocol(worker):
    async def greet():
        async with connect(worker.address, version=99) as stream:
            await stream.recv_message()

    with pytest.raises(
        GRPCError, match=f"speaks protocol {wire.PROTOCOL_VERSION}, and the gateway 99"
    ):
        asyncio.run(greet())
