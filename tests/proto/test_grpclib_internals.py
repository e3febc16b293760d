"""Names each private part of grpclib that we use, so that an upgrade which moves one fails here."""

import asyncio
import dataclasses
import inspect
from functools import partial

import pytest
from grpclib.client import Channel
from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from grpclib.stream import recv_message

from llm_proto.transport import grpclib_internals as internals
from llm_proto.transport.addresses import Address
from llm_proto.transport.channel import GuardedServer
from llm_proto.transport.codec import Codec, ProtocolError
from llm_proto.wire import messages

ROUTE, TYPES = "/test.Service/Call", (messages.Hello, messages.Hello)
pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def test_keepalive_has_its_options():
    assert {field.name for field in dataclasses.fields(Configuration) if field.name[0] == "_"} == {
        "_keepalive_time",
        "_keepalive_timeout",
        "_keepalive_permit_without_calls",
        "_http2_max_pings_without_data",
        "_http2_min_sent_ping_interval_without_data",
    }


def test_the_methods_that_we_override_are_there():
    assert inspect.iscoroutinefunction(Channel._create_connection)
    assert list(inspect.signature(Channel._create_connection).parameters) == ["self"]
    assert list(inspect.signature(Server._protocol_factory).parameters) == ["self"]


async def test_a_server_has_its_header_encoding_and_its_handler():
    server = Server([])
    assert server._h2_config.header_encoding == "ascii"
    accept = server._protocol_factory().handler.accept
    assert list(inspect.signature(accept).parameters) == ["stream", "headers", "release_stream"]


async def test_a_call_has_its_route_its_connection_and_its_buffer():
    seen, listener = {}, Address("127.0.0.1", 0).listen()

    class Service:
        def __mapping__(self):
            return {ROUTE: Handler(self.call, Cardinality.UNARY_UNARY, *TYPES)}

        async def call(self, stream):
            inner = stream._stream
            seen["route"] = stream._method_name
            seen["reads"] = type(inner).recv_data, inner.buffer.read
            seen["port"] = inner.connection._transport.get_extra_info("sockname")[1]
            await stream.send_message(await stream.recv_message())

    address = Address.of(listener)
    async with GuardedServer([Service()], 99) as server, Channel(*address) as channel:
        await server.start(sock=listener)
        async with channel.request(ROUTE, Cardinality.UNARY_UNARY, *TYPES) as stream:
            await stream.send_message(messages.Hello(), end=True)
            await stream.recv_message()
        assert (seen["route"], seen["port"]) == (ROUTE, address.port)
        assert all(map(inspect.iscoroutinefunction, seen["reads"]))
        protocol = await channel.__connect__()
        protocol.processor.close()
        with pytest.raises(AttributeError, match="_transport"):
            protocol.connection._transport  # noqa: B018


@pytest.mark.parametrize(
    ("frame", "cause"), [(b"\1\0\0\0\0", "compressed"), (b"\0\0\0\0\2\10", "shorter")]
)
async def test_a_bad_frame_raises_what_we_expect(frame, cause):
    class Source(asyncio.StreamReader):
        recv_data = asyncio.StreamReader.read

    (source := Source()).feed_data(frame)
    with pytest.raises(ProtocolError, match=cause):
        await internals.receive(partial(recv_message, source, Codec(), messages.Hello))
