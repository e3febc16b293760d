"""The gRPC service: joins each gateway's stream to the one engine."""

import asyncio
import dataclasses
import itertools
import socket
import time
from dataclasses import dataclass, field

import anyio
import numpy as np
import structlog
from anyio.abc import TaskGroup, TaskStatus
from anyio.streams.memory import MemoryObjectSendStream
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server, Stream

from llm_engine.decoding.grammar.compiler import GrammarCompiler
from llm_engine.decoding.guides import Matcher
from llm_engine.worker.loop import EngineLoop
from llm_engine.worker.spans import Spans
from llm_proto import channel, wire
from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.request import Request
from llm_proto.step import Step
from llm_proto.traces import TraceContext, Tracer
from llm_proto.wire import REQUEST_ID_BITS, messages

log = structlog.get_logger()

_OUTBOX_MESSAGES = 16384
GatewayStream = Stream[messages.GatewayMessage, messages.WorkerMessage]


@dataclass
class _Gateway:
    """In the engine, a request's id is its gateway's `base` plus the id that the gateway chose."""

    base: int
    outbox: MemoryObjectSendStream[messages.WorkerMessage]
    scope: anyio.CancelScope
    live: set[int] = field(default_factory=set)
    compiler: GrammarCompiler | None = None  # for its vocabulary

    def send(self, message: messages.WorkerMessage) -> None:
        try:
            self.outbox.send_nowait(message)
        except anyio.WouldBlock:
            log.warning("dropping a gateway that has stopped reading")
            self.scope.cancel()
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            pass  # it has left


class WorkerService:
    def __init__(self, loop: EngineLoop, welcome: messages.Welcome, tracer: Tracer) -> None:
        self._spans = Spans(tracer)
        self._loop = loop
        self._welcome = welcome
        self._gateways: dict[int, _Gateway] = {}
        self._numbers = itertools.count()
        self._compiler: GrammarCompiler | None = None  # gateways with one vocabulary share it

    def __mapping__(self) -> dict[str, Handler]:
        types = messages.GatewayMessage, messages.WorkerMessage
        return {channel.CONNECT_ROUTE: Handler(self._connect, Cardinality.STREAM_STREAM, *types)}

    async def serve(self, listener: socket.socket) -> None:
        """Serve until the loop is stopped, or fails."""
        call_soon = asyncio.get_running_loop().call_soon_threadsafe

        def emit(step: Step) -> None:
            call_soon(self._deliver, step)

        server = Server([self], config=channel.CONFIGURATION)
        await server.start(sock=listener, backlog=2048)
        try:
            await anyio.to_thread.run_sync(self._loop.run, emit, abandon_on_cancel=True)
        finally:
            self._loop.stop()
            server.close()

    async def _connect(self, stream: GatewayStream) -> None:
        first = await stream.recv_message()
        version = first.hello.protocol_version if first and first.hello else None
        if version != wire.PROTOCOL_VERSION:
            raise GRPCError(
                Status.FAILED_PRECONDITION,
                f"the worker speaks protocol {wire.PROTOCOL_VERSION}, and the gateway {version}",
            )
        await stream.send_message(messages.WorkerMessage(welcome=self._welcome))
        number = next(self._numbers)
        outbox, pending = anyio.create_memory_object_stream[messages.WorkerMessage](
            _OUTBOX_MESSAGES
        )
        with outbox, pending:
            async with anyio.create_task_group() as tasks:
                gateway = _Gateway(number << REQUEST_ID_BITS, outbox, tasks.cancel_scope)
                self._gateways[number] = gateway
                try:
                    tasks.start_soon(self._beat, gateway)
                    tasks.start_soon(self._read, stream, gateway, tasks)
                    async for message in pending:
                        await stream.send_message(message)
                finally:  # it must not await: grpclib's cancellation passes through shields
                    del self._gateways[number]
                    self._abort(gateway, gateway.live.copy())

    async def _beat(self, gateway: _Gateway) -> None:
        while True:
            heartbeat = messages.Heartbeat(**dataclasses.asdict(self._loop.stats))
            gateway.send(messages.WorkerMessage(heartbeat=heartbeat))
            await anyio.sleep(channel.HEARTBEAT_SECONDS)

    async def _read(self, stream: GatewayStream, gateway: _Gateway, tasks: TaskGroup) -> None:
        async for message in stream:
            if message.submit is not None:
                await tasks.start(self._submit, message.submit, gateway)
            elif message.abort is not None:
                self._abort(gateway, gateway.live.intersection(wire.decode_abort(message.abort)))
            elif message.vocabulary is not None:
                tokens = wire.decode_vocabulary(message.vocabulary, self._welcome.vocab_size)
                if self._compiler is None or self._compiler.tokens != tokens:
                    self._compiler = GrammarCompiler(tokens)
                gateway.compiler = self._compiler
            elif message.reset_prefix_cache is not None:
                self._loop.reset_prefix_cache()
                verdict = messages.Verdict(request_id=message.reset_prefix_cache.request_id)
                gateway.send(messages.WorkerMessage(verdict=verdict))
        gateway.scope.cancel()

    async def _submit(
        self, submit: messages.Submit, gateway: _Gateway, task_status: TaskStatus[None]
    ) -> None:
        """Later messages are read while its grammar compiles."""
        task_status.started()
        arrived, call_soon = time.monotonic(), asyncio.get_running_loop().call_soon_threadsafe
        ids: set[int] = set()

        def decided(error: InvalidRequest | Unavailable | None) -> None:
            verdict = messages.Verdict(request_id=int.from_bytes(submit.request_ids[:8], "little"))
            if error is not None:
                gateway.live -= ids
                self._spans.close((gateway.base + i for i in ids), "refused")
                verdict.rejection = wire.encode_rejection(error)
            gateway.send(messages.WorkerMessage(verdict=verdict))

        try:
            requests = wire.decode_submit(submit)
            new = {request.id for request in requests}
            if len(new) < len(requests) or new & gateway.live:
                raise InvalidRequest("A request's id is already in use.")
            gateway.live |= (ids := new)
            own = [dataclasses.replace(r, id=gateway.base + r.id) for r in requests]
            parent = TraceContext(submit.traceparent, submit.tracestate)
            self._spans.open([r.id for r in own], parent, arrived, len(own[0].prompt))
            matchers = await _matchers(requests, gateway.compiler)
            if ids <= gateway.live:
                self._loop.submit(own, matchers, arrived, lambda error: call_soon(decided, error))
            else:  # they were aborted meanwhile
                decided(None)
        except (InvalidRequest, Unavailable) as error:
            decided(error)

    def _abort(self, gateway: _Gateway, ids: set[int]) -> None:
        gateway.live -= ids
        for request_id in ids:
            self._loop.abort(gateway.base + request_id)
        self._spans.close(gateway.base + request_id for request_id in ids)

    def _deliver(self, step: Step) -> None:
        self._spans.follow(step)
        numbers = step.request_ids >> REQUEST_ID_BITS
        for number, gateway in self._gateways.items():
            rows = numbers == number
            if not rows.any():
                continue
            part = step if rows.all() else step.take(rows)
            part.request_ids = part.request_ids - np.uint64(gateway.base)
            part.prompt_logprobs = {i - gateway.base: v for i, v in part.prompt_logprobs.items()}
            gateway.live.difference_update(part.request_ids[part.finishes != 0].tolist())
            gateway.send(messages.WorkerMessage(step=wire.encode_step(part)))


async def _matchers(
    requests: list[Request], compiler: GrammarCompiler | None
) -> list[Matcher | None]:
    if (source := requests[0].grammar) is None:
        return [None] * len(requests)
    if compiler is None or not requests[0].stop_token_ids:
        raise InvalidRequest("A grammar needs a vocabulary and a stop token.")
    # Shielded, since other requests may be waiting for the same grammar.
    compiled = await asyncio.shield(asyncio.wrap_future(compiler.compile(source)))
    return [compiler.matcher(compiled, request) for request in requests]
