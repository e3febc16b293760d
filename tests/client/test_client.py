"""llm-client against a real gateway. The HTTP API is the oracle."""

import asyncio
import socket
import subprocess
import sys

import grpc
import pydantic
import pytest
from grpclib.client import Channel
from grpclib.const import Cardinality, Handler
from grpclib.health.v1 import health_grpc, health_pb2
from grpclib.reflection.v1 import reflection_grpc, reflection_pb2
from grpclib.server import Server
from opentelemetry.sdk.trace import TracerProvider

import llm_client
from llm_client import AsyncClient, Tool
from llm_gateway.rpc.generated import gateway_pb2
from llm_proto.addresses import Address
from tests.gateway.test_dialects import ARGUMENTS, REPLY, SCHEMA
from tests.models import SMOL
from tests.servers import wait_for

pytestmark = pytest.mark.anyio
ASK = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"max_tokens": 6000, "ignore_eos": True}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(gateway):
    async with AsyncClient(gateway.grpc_address) as client:
        yield client


async def test_chat_whole_and_streamed(client, gateway):
    options = {"seed": 3, "n": 2, "max_tokens": 9, "top_k": 5, "logit_bias": {7: 1.5}, "stop": "?"}
    _, http = gateway.call("/v1/chat/completions", options | {"messages": ASK, "logprobs": True})
    whole = await client.chat(ASK, logprobs=2, **options)
    async with client.chat_stream(ASK, logprobs=2, **options) as stream:
        first = await anext(stream)
        assert (await stream.reply()).choices == whole.choices
    assert len(first.token_ids) == 1
    assert whole.usage.output_tokens == http["usage"]["completion_tokens"]
    for ours, theirs in zip(whole.choices, http["choices"], strict=True):
        assert (ours.text, ours.finish_reason) == (
            theirs["message"]["content"],
            theirs["finish_reason"],
        )
        assert [e.logprob for e in ours.logprobs] == [
            e["logprob"] for e in theirs["logprobs"]["content"]
        ]
        assert len(ours.logprobs[0].top) == 2


async def test_completions_tokens_and_models(client):
    ids = await client.tokenize("1, 2, 3,")
    assert await client.detokenize(ids) == "1, 2, 3,"
    async with client.complete_stream(ids, temperature=0, max_tokens=3) as stream:
        assert "".join([chunk.text async for chunk in stream]) == " 4,"
    assert (await client.complete("1, 2, 3,", temperature=0, max_tokens=3)).text == " 4,"
    assert (
        len(await client.tokenize(ASK))
        == (await client.chat(ASK, max_tokens=1)).usage.prompt_tokens
    )
    assert await client.models() == [llm_client.Model(SMOL, 8192)]


async def test_parse(client):
    class Answer(pydantic.BaseModel):
        capital: str

    assert "Paris" in (await client.parse(ASK, Answer, temperature=0)).capital
    with pytest.raises(llm_client.IncompleteOutput):
        await client.parse(ASK, Answer, max_tokens=2)


async def test_a_tool_loop(scripted):
    gateway, tools = scripted(REPLY), [Tool("weather", "Now", SCHEMA)]
    async with AsyncClient(gateway.grpc_address) as client:
        async with client.chat_stream(ASK, tools=tools) as stream:
            reply = await stream.reply()
        assert [call.arguments for call in reply.tool_calls] == ARGUMENTS
        assert (reply.choices[0].reasoning, reply.finish_reason) == ("Two places.", "tool_calls")
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "4 C"}
        await client.chat([*ASK, reply.message, result], tools=tools, tool_choice=tools[0])
    assert "Tromsø" in gateway.prompt().partition("4 C")[0]
    assert "weather" in gateway.requests[-1].grammar


@pytest.mark.parametrize(
    ("prompt", "options", "error", "param"),
    [
        ("a", {"top_p": 2}, llm_client.InvalidRequest, "top_p"),
        ("a", {"max_tokens": -1}, llm_client.InvalidRequest, "max_tokens"),
        ("a", {"seed": 2**70}, llm_client.InvalidRequest, "seed"),
        ("a", {"temperature": "hot"}, llm_client.InvalidRequest, None),
        ("a", {"structured_outputs": {"choice": []}}, llm_client.InvalidRequest, None),
        ([-1], {}, llm_client.InvalidRequest, "prompt"),
        ([1] * 9000, {}, llm_client.ContextLengthExceeded, "prompt"),
        ("a" * 2**24, {}, llm_client.InvalidRequest, None),
        ("a", {"model": "other"}, llm_client.ModelNotFound, None),
    ],
    ids=lambda value: repr(value)[:20],
)
async def test_errors_are_typed(client, prompt, options, error, param):
    with pytest.raises(error) as caught:
        await client.complete(prompt, **options)
    assert getattr(caught.value, "param", None) == param


async def test_leaving_the_block_or_a_deadline_cancels_the_call(client, worker):
    before = await asyncio.to_thread(worker.stats_when_idle)
    async with client.complete_stream("Once", **ENDLESS) as stream:
        await anext(stream)
    with pytest.raises(llm_client.DeadlineExceeded):
        await client.complete("Once", timeout=0.3, **ENDLESS)
    with pytest.raises(llm_client.DeadlineExceeded):
        await client.complete_stream("Once", timeout=0.3, **ENDLESS).reply()
    assert (await asyncio.to_thread(worker.stats_when_idle)).steps - before.steps < 1000


async def test_it_retries_only_before_the_first_token(scripted):
    async with AsyncClient(scripted("").grpc_address, max_retries=2) as client:
        gateway = scripted("Hi", refusals=2)
        assert ((await client.complete_stream("a").reply()).text, len(gateway.requests)) == (
            "Hi",
            3,
        )
        scripted("Hi", refusals=3)
        with pytest.raises(llm_client.Unavailable, match="full"):
            await client.complete("a")
        scripted("Hi", fails=True)
        with pytest.raises(llm_client.ServerError, match="not finite"):
            await client.complete_stream("a").reply()
        assert len(gateway.requests) == 1


async def test_a_gateway_that_is_not_there():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with AsyncClient(str(Address.of(unused)), max_retries=1) as client:
            with pytest.raises(llm_client.Unavailable, match="connection to"):
                await client.models()


async def test_250_streams_are_open_at_once(scripted_pair, scripted):
    gateway = scripted("")
    scripted_pair[1].script = []  # so that none of them ends
    async with AsyncClient(gateway.grpc_address, max_retries=0) as client:
        calls = [asyncio.create_task(client.complete_stream("a").reply()) for _ in range(250)]
        await asyncio.to_thread(wait_for, lambda: len(gateway.requests) == 250)
        assert not any(call.done() for call in calls)
        assert await client.models()
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)


async def test_the_current_trace_goes_along():
    class Service:
        def __mapping__(self):
            return {
                "/llm.gateway.v1.Gateway/ListModels": Handler(
                    self.models,
                    Cardinality.UNARY_UNARY,
                    gateway_pb2.ListModelsRequest,
                    gateway_pb2.Models,
                )
            }

        async def models(self, stream):
            model = gateway_pb2.Model(id=stream.metadata["traceparent"])
            await stream.send_message(gateway_pb2.Models(models=[model]))

    listener, server = Address("127.0.0.1", 0).listen(), Server([Service()])
    await server.start(sock=listener)
    with TracerProvider().get_tracer("test").start_as_current_span("call") as span:
        async with AsyncClient(str(Address.of(listener))) as client:
            (seen,) = await client.models()
    server.close()
    assert f"{span.get_span_context().trace_id:032x}" in seen.id


async def test_health_and_reflection(gateway):
    async with Channel(*Address.parse(gateway.grpc_address)) as channel:
        health = await health_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        ask = reflection_pb2.ServerReflectionRequest
        listed, found = await reflection_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            [ask(list_services=""), ask(file_containing_symbol="llm.gateway.v1.Gateway")]
        )
    assert health.status == health.SERVING
    assert "llm.gateway.v1.Gateway" in [s.name for s in listed.list_services_response.service]
    assert b"ChatStream" in found.file_descriptor_response.file_descriptor_proto[0]


def test_googles_client_works_and_damaged_bytes_are_refused(gateway):
    with grpc.insecure_channel(gateway.grpc_address) as channel:
        tokenize = channel.unary_unary("/llm.gateway.v1.Gateway/Tokenize")
        reply = tokenize(gateway_pb2.TokenizeRequest(prompt="1").SerializeToString())
        assert gateway_pb2.Tokens.FromString(reply).token_ids == [33]
        with pytest.raises(grpc.RpcError, match="damaged"):
            tokenize(b"\xff\xff")


def test_it_imports_nothing_heavy():
    code = "import sys, llm_client; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "llm_client" in loaded
    assert not loaded & {"torch", "numpy", "llm_proto", "llm_gateway", "opentelemetry"}
