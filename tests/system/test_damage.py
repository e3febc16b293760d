"""Whatever bytes reach a worker's or a gateway's gRPC port, only their own call fails."""

import asyncio
import json
import socket
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.health.v1.health_pb2 import HealthCheckRequest
from grpclib.reflection.v1.reflection_pb2 import ServerReflectionRequest

from llm_gateway.rpc.generated import gateway_pb2 as pb
from llm_proto import SamplingParams, wire
from llm_proto.adapters import Adapter
from llm_proto.commands import (
    LoadLora,
    PrefixCacheReset,
    ResetPrefixCache,
    encode_command,
    encode_reply,
)
from llm_proto.hub.model_files import ModelFiles
from llm_proto.media import Media
from llm_proto.request import LatencySLO, Request
from llm_proto.transport import channel
from llm_proto.transport.addresses import Address
from llm_proto.wire import messages
from llm_text import TextModel
from tests.damage import REFUSALS, Raw, frame, maybe_damaged, opened, seeded, spoiled, status_of
from tests.models import EOS, VOCAB
from tests.servers import PATIENCE, Gateway, Worker

To = messages.GatewayMessage
HELLO = To(hello=messages.Hello(protocol_version=wire.PROTOCOL_VERSION))
PLAIN = Request(0, np.arange(20, dtype=np.int32), SamplingParams(max_tokens=4, seed=1))
LAST_ID = 2**wire.REQUEST_ID_BITS - 2


def grammar(pattern):
    return json.dumps({"type": "structural_tag", "format": {"type": "regex", "pattern": pattern}})


def submit(*ids, **changes):
    return To(submit=wire.encode_submit([replace(PLAIN, id=i, **changes) for i in ids]))


def abort(*ids):
    return To(abort=wire.encode_abort(list(ids)))


def execute(request_id, command):
    return To(command={"request_id": request_id, "payload": encode_command(command)})


_RICH = SamplingParams(
    max_tokens=5,
    min_tokens=2,
    top_k=9,
    top_p=0.9,
    repetition_penalty=1.1,
    logprobs=2,
    prompt_logprobs=1,
    logit_bias={3: 1.0, 4: -1.0},
    stop_token_ids=[7],
    allowed_token_ids=[3, 4, 5],
)
SUBMITS = [
    submit(1),
    submit(2, 3, params=_RICH, bad_words=((3, 4),), cache_salt="salt", eos_token_ids=(EOS,)),
    submit(4, 5, output=np.int32([8, 9]), bounds=LatencySLO(9, 1), priority=-3),
    submit(6, grammar=grammar("[ab]{3}"), eos_token_ids=(EOS,)),
    submit(
        7,
        media=(Media.of("image", np.zeros((2, 2, 3), np.uint8), 1, 1),),
        adapter=Adapter("0", "/"),
    ),
]
OTHERS = [
    HELLO,
    To(proof=messages.Proof(digest=b"proof")),
    abort(1, 3, 6),
    execute(8, ResetPrefixCache("tenant")),
    To(watch_cache=messages.WatchCache()),
    To(isolate=messages.Isolate(request_id=9)),
    To(end_isolation=messages.EndIsolation()),
    execute(10, LoadLora("0", "/")),
]


@pytest.fixture(scope="module")
def target(tiny):
    flags = "--scheduling-policy=slo", "--max-model-len=400", "--num-gpu-blocks-override=60"
    with Worker(tiny(), *flags, "--max-num-seqs=4", "--max-num-queued-reqs=16") as worker:
        tokens = TextModel(ModelFiles(str(tiny()))).vocabulary(VOCAB)
        worker.vocabulary = To(vocabulary=wire.encode_vocabulary(tokens))
        yield worker


@pytest.fixture(scope="module")
def front(tiny, target):
    with Gateway(tiny(), "--worker", target.address) as gateway:
        yield gateway.ready()


@pytest.fixture
def dial(target):
    """Gives `run`, and a channel to an address. Afterwards, the worker must be unharmed."""
    start, channels = len(target.log), []

    async def connect(address):
        channels.append(Channel(*Address.parse(address), codec=Raw()))
        return channels[-1]

    with asyncio.Runner() as runner:
        yield lambda address: (runner.run, runner.run(connect(address)))
        for each in channels:
            each.close()
        runner.run(asyncio.sleep(0))
    assert "Traceback" not in target.log[start:], target.log[start:]
    target.stats_when_idle()


async def tokens_after(connection, data, request_id=LAST_ID):
    """Those of a request on a new stream; by default of a plain one that follows the bytes."""
    if request_id == LAST_ID:
        data += frames(To(end_isolation=messages.EndIsolation()), submit(LAST_ID))
    async with opened(connection, channel.CONNECT_ROUTE) as stream:
        await stream.write(data)
        tokens = []
        async for reply in stream:
            reply = messages.WorkerMessage.FromString(reply)
            for token in wire.decode_step(reply.step) if reply.HasField("step") else ():
                if token.request_id == request_id:
                    tokens.append(token.id)
                    if token.finish:
                        return tokens
        await stream.recv_trailing_metadata()
    raise AssertionError("the stream has ended with no cause")


def frames(*sent):
    return b"".join(frame(message.SerializeToString()) for message in sent)


def test_damaged_messages_to_a_worker_end_at_most_their_own_stream(target, dial):
    run, connection = dial(target.address)
    expected, outcomes = run(tokens_after(connection, frames(HELLO))), []

    async def beside_a_bystander(data):
        bystander = asyncio.create_task(tokens_after(connection, frames(HELLO)))
        try:
            assert await tokens_after(connection, data) == expected
            outcomes.append(Status.OK)
        except GRPCError as error:
            outcomes.append(error.status)
        assert await bystander == expected

    @seeded(150)
    def check(random):
        chosen = [message for message in SUBMITS if random.random() < 0.4]
        for other in random.choices(OTHERS, k=random.randint(0, 3)):
            chosen.insert(random.randint(0, len(chosen)), other)
        data = b"".join(frame(maybe_damaged(random, message, 0.6)) for message in chosen)
        run(beside_a_bystander(frames(HELLO, target.vocabulary) + data))
        assert outcomes[-1] in {Status.OK, *REFUSALS}

    check()
    assert {Status.OK, Status.INVALID_ARGUMENT} <= set(outcomes)


def test_damaged_greetings_frames_and_health_checks_are_refused_by_a_worker(target, dial):
    run, connection = dial(target.address)
    allowed = {Status.OK, Status.FAILED_PRECONDITION, Status.NOT_FOUND, *REFUSALS}
    calls = [
        (channel.CONNECT_ROUTE, b"", HELLO),
        (channel.CONNECT_ROUTE, b"", SUBMITS[0]),
        (channel.CONNECT_ROUTE, frames(HELLO), SUBMITS[0]),
        ("/grpc.health.v1.Health/Check", b"", HealthCheckRequest(service="a")),
        ("/grpc.health.v1.Health/Watch", b"", HealthCheckRequest(service="a")),
    ]

    @seeded(100)
    def check(random):
        route, before, message = random.choice(calls)
        data = before + spoiled(random, message)
        assert run(status_of(connection, route, data, 1 if "Watch" in route else 99)) in allowed

    check()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (
            [To(vocabulary=messages.Vocabulary(tokens=b"ab", lengths=np.int32([5, -3]).tobytes()))],
            "vocabulary",
        ),
        ([To(abort=messages.Abort(request_ids=b"odd"))], "column"),
        ([submit(5), abort(5), submit(5)], "ids must rise"),
        ([To(command={"payload": b"odd"})], "no command"),
    ],
)
def test_a_worker_drops_a_gateway_that_breaks_the_protocol(target, dial, sent, cause):
    run, connection = dial(target.address)
    with pytest.raises(GRPCError, match=cause):
        run(tokens_after(connection, frames(HELLO, *sent)))


def test_each_command_is_answered_under_its_own_id(target, dial):
    run, connection = dial(target.address)
    unknown = To(command={"request_id": 1, "payload": msgspec.msgpack.encode({"type": "Dance"})})
    sent = [unknown, execute(2, LoadLora("0", "/")), execute(3, ResetPrefixCache())]

    async def replies_to(sent):
        async with opened(connection, channel.CONNECT_ROUTE) as stream:
            await stream.write(frames(HELLO, *sent))
            replies = {}
            while len(replies) < len(sent):
                message = messages.WorkerMessage.FromString(await stream.recv_message())
                if message.HasField("command_reply"):
                    replies[message.command_reply.request_id] = message.command_reply
            return replies

    replies = run(replies_to(sent))
    assert "does not know the command 'Dance'" in replies[1].rejection.message
    assert "--enable-lora" in replies[2].rejection.message
    assert replies[3].payload == encode_reply(PrefixCacheReset())


def test_a_choice_runs_though_its_sibling_is_aborted_while_their_grammar_compiles(target, dial):
    run, connection = dial(target.address)
    both = submit(1, 2, grammar=grammar("xyz"), eos_token_ids=(EOS,))
    assert (
        len(run(tokens_after(connection, frames(HELLO, target.vocabulary, both, abort(1)), 2))) == 4
    )


def public_calls():
    options = pb.Options(
        max_tokens=3, n=2, seed=1, top_p=0.9, logprobs=1, logit_bias={5: 1}, stop=["zz"]
    )
    guided = pb.Options(max_tokens=3, structured_outputs={"choice": ["a", "b"]}, bad_words=["c"])
    called = pb.ToolCall(id="1", name="f", arguments="{}")
    talk = [
        pb.Message(role="user", parts=[{"text": "Hi"}]),
        pb.Message(role="assistant", tool_calls=[called]),
        pb.Message(role="tool", tool_call_id="1", content="4"),
    ]
    tool = pb.Tool(name="f", parameters='{"type": "object"}')
    chats = [
        pb.ChatRequest(messages=talk[:1], options=options, chat_template_kwargs='{"a": 1}'),
        pb.ChatRequest(messages=talk, options={"max_tokens": 3}, tools=[tool], tool_name="f"),
    ]
    completions = [
        pb.CompleteRequest(prompt="Hi", options=guided),
        pb.CompleteRequest(prompt_token_ids=[1, 2], options=options),
    ]
    own = {
        **dict.fromkeys(["Chat", "ChatStream"], chats),
        **dict.fromkeys(["Complete", "CompleteStream"], completions),
        "Embed": [pb.EmbedRequest(input=["Hi"], dimensions=4)],
        "Rerank": [pb.RerankRequest(query="Hi", documents=["a"], options={"instruction": "b"})],
        "Score": [pb.ScoreRequest(queries=["Hi"], documents=["a"])],
        "Classify": [pb.ClassifyRequest(input=["Hi"], use_activation=False)],
        **dict.fromkeys(["Transcribe", "TranscribeStream"], (pb.TranscribeRequest(file=b"RIFF"),)),
        "Tokenize": [pb.TokenizeRequest(prompt="Hi"), pb.TokenizeRequest(messages=talk)],
        "Detokenize": [pb.DetokenizeRequest(token_ids=[1, 2])],
        "ListModels": [pb.ListModelsRequest()],
    }
    assert set(own) == set(pb.DESCRIPTOR.services_by_name["Gateway"].methods_by_name)
    reflection = ServerReflectionRequest(file_containing_symbol="llm.gateway.v1.Gateway")
    return [
        *((f"/llm.gateway.v1.Gateway/{name}", each) for name, all_ in own.items() for each in all_),
        *((f"/grpc.health.v1.Health/{name}", HealthCheckRequest()) for name in ("Check", "Watch")),
        *(
            (f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo", reflection)
            for version in ("v1", "v1alpha")
        ),
    ]


def test_damaged_calls_to_a_gateway_are_served_or_refused(front, dial):
    run, connection = dial(front.grpc_address)
    body, calls, served = {"prompt": "Hi", "seed": 1}, public_calls(), set()
    expected = front.call("/v1/completions", body)[1]["choices"]

    @seeded(600)
    def check(random):
        route, message = random.choice(calls)
        data = spoiled(random, message)
        status = run(status_of(connection, route, data, 1 if "Watch" in route else 9999))
        assert status in {Status.OK, Status.NOT_FOUND, Status.UNAVAILABLE, *REFUSALS}, (route, data)
        served.update([route] if status == Status.OK else [])

    check()
    unserved = {route.rpartition("/")[2] for route, _ in calls if route not in served}
    assert unserved == {"Embed", "Rerank", "Score", "Classify", "Transcribe", "TranscribeStream"}
    assert front.call("/v1/completions", body)[1]["choices"] == expected
    assert not front.events("worker unavailable")
    assert "Traceback" not in front.log, front.log


@pytest.mark.parametrize("header", [("x-request-id", "é"), ("trace-bin", "a"), ("a-bin", "é")])
def test_metadata_that_cannot_be_decoded_does_no_harm(front, dial, monkeypatch, header):
    monkeypatch.setattr("grpclib.client.encode_metadata", lambda _: [header])
    run, connection = dial(front.grpc_address)
    assert run(status_of(connection, "/llm.gateway.v1.Gateway/ListModels", frame(b""))) == Status.OK
    assert "Traceback" not in front.log, front.log


def test_http_1_on_the_grpc_port_is_shut_out(front):
    with socket.create_connection(Address.parse(front.grpc_address), PATIENCE) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n")
        while connection.recv(4096):
            pass
    assert "Traceback" not in front.log, front.log
