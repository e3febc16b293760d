"""The gateway's stream to one worker."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Sequence

import anyio
import grpclib.client
import structlog
from anyio.streams.memory import MemoryObjectSendStream
from grpclib.const import Cardinality
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from llm_gateway.telemetry.metrics import Report
from llm_proto import channel, wire
from llm_proto.addresses import Address
from llm_proto.errors import Unavailable
from llm_proto.request import Limits, Request
from llm_proto.step import Token
from llm_proto.traces import TraceContext
from llm_proto.wire import messages

log = structlog.get_logger()

_SILENT_SECONDS = 10.0
_RETRY_SECONDS = 1.0
_OUTBOX_MESSAGES = 65536
_FIRST_COMMAND_ID = 2**wire.REQUEST_ID_BITS
_FAILURES = (OSError, GRPCError, ProtocolError, StreamTerminatedError, ValueError)

WorkerStream = grpclib.client.Stream[messages.GatewayMessage, messages.WorkerMessage]


class Inbox:
    """What a worker has sent for one submission. The link fills it and never waits for a reader.

    It is bounded by the requests' `max_tokens`, and in time by the deadline on writes to clients.
    """

    def __init__(self) -> None:
        self.accepted = False
        self.tokens: list[Token] = []
        self.error: Exception | None = None
        self._loop = asyncio.get_running_loop()  # each lookup is a system call
        self._waiter: asyncio.Future[None] | None = None  # far cheaper than an event a token

    def notify(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self) -> None:
        """Wait for news, or raise the error that has ended the submission."""
        if self.error is not None:
            raise self.error
        self._waiter = self._loop.create_future()
        await self._waiter

    async def until_accepted(self) -> None:
        while not self.accepted:
            await self.wait()


class WorkerLink:
    def __init__(
        self,
        address: Address,
        engine: int,
        on_connect: Callable[[], None],
        vocabulary: Callable[[int], list[bytes]],
    ) -> None:
        self.address = address
        self.engine = engine  # its number in the metrics
        self.heartbeat: messages.Heartbeat | None = None
        self._on_connect = on_connect
        self.welcome: messages.Welcome | None = None  # set while it is connected
        self._outbox: MemoryObjectSendStream[messages.GatewayMessage] | None = None
        self._inboxes: dict[int, Inbox] = {}  # by request id
        self._heard = False
        self._vocabulary = vocabulary
        self._sent_vocabulary = False
        self._command_ids = itertools.count(_FIRST_COMMAND_ID)

    @property
    def load(self) -> int:
        return len(self._inboxes)

    @property
    def report(self) -> Report:
        return Report(
            self.engine, "ready" if self.welcome else "down", self.welcome, self.heartbeat
        )

    @property
    def limits(self) -> Limits:
        if (welcome := self.welcome) is None:
            raise Unavailable("The worker is not connected.")
        return Limits(welcome.vocab_size, welcome.max_model_len, welcome.pool_tokens)

    def submit(self, requests: Sequence[Request], trace: TraceContext) -> Inbox:
        for request in requests:  # the worker does too, but it should not have to receive them
            self.limits.check(request)
        submit = wire.encode_submit(requests)
        submit.traceparent, submit.tracestate = trace
        # Half of the outbox is kept for aborts, of which each request sends at most one.
        if self._outbox is None or self.load + len(requests) > _OUTBOX_MESSAGES // 2:
            raise Unavailable("The worker takes no more requests. Try again later.", "queue_full")
        if submit.grammar and not self._sent_vocabulary:
            tokens, self._sent_vocabulary = self._vocabulary(self.limits.vocab_size), True
            self._send(messages.GatewayMessage(vocabulary=wire.encode_vocabulary(tokens)))
        self._send(messages.GatewayMessage(submit=submit))
        inbox = Inbox()
        self._inboxes.update((request.id, inbox) for request in requests)
        return inbox

    def reset_prefix_cache(self) -> Inbox:
        command = messages.ResetPrefixCache(request_id=next(self._command_ids))
        inbox = self._inboxes[command.request_id] = Inbox()
        self._send(messages.GatewayMessage(reset_prefix_cache=command))
        return inbox

    def abort(self, request_ids: Iterable[int]) -> None:
        """It never waits, so that a cancelled task can call it. Ended requests are ignored."""
        if live := [i for i in request_ids if self._inboxes.pop(i, None)]:
            self._send(messages.GatewayMessage(abort=wire.encode_abort(live)))

    def disconnect(self, reason: str) -> None:
        """Fail every request, and take no more until the next connection."""
        if self._outbox is not None:
            self._outbox.close()
        self.welcome = self.heartbeat = self._outbox = None
        self._sent_vocabulary = False
        for inbox in self._inboxes.values():
            inbox.error = Unavailable(reason)
            inbox.notify()
        self._inboxes.clear()

    async def run(self) -> None:
        """Keep connected, until cancelled."""
        last_cause = None
        while True:
            cause = "the stream ended"
            try:
                await self._connect()
            except* _FAILURES as group:
                error = group.exceptions[0]
                cause = error.message or "" if isinstance(error, GRPCError) else str(error)
            if self.welcome is not None or cause != last_cause:
                log.warning("worker unavailable", address=str(self.address), cause=cause)
            last_cause = cause
            self.disconnect(f"The connection to the worker was lost: {cause}.")
            await anyio.sleep(_RETRY_SECONDS)

    def _send(self, message: messages.GatewayMessage) -> None:
        try:
            if self._outbox is not None:
                self._outbox.send_nowait(message)
        except (anyio.WouldBlock, anyio.BrokenResourceError):
            self.disconnect("The worker has stopped reading requests.")

    async def _connect(self) -> None:
        types = messages.GatewayMessage, messages.WorkerMessage
        async with (
            grpclib.client.Channel(*self.address, config=channel.CONFIGURATION) as connection,
            connection.request(channel.CONNECT_ROUTE, Cardinality.STREAM_STREAM, *types) as stream,
        ):
            outbox, pending = anyio.create_memory_object_stream[messages.GatewayMessage](
                _OUTBOX_MESSAGES
            )
            with pending:
                self.welcome, self._outbox = await self._greet(stream), outbox
                self._on_connect()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._read, stream)
                    tasks.start_soon(self._watch)
                    async for message in pending:
                        await stream.send_message(message)
                    raise ConnectionError("the gateway closed it")

    async def _greet(self, stream: WorkerStream) -> messages.Welcome:
        hello = messages.Hello(protocol_version=wire.PROTOCOL_VERSION)
        with anyio.move_on_after(_SILENT_SECONDS):
            await stream.send_message(messages.GatewayMessage(hello=hello))
            reply = await stream.recv_message()
            if reply is None:
                await stream.end()
                await stream.recv_trailing_metadata()  # raises the worker's reason
            elif reply.welcome is not None:
                return reply.welcome
        raise ConnectionError("it did not answer")

    async def _watch(self) -> None:
        """A frozen worker keeps its connection open, so only its silence shows it."""
        while True:
            self._heard = False
            await anyio.sleep(_SILENT_SECONDS / 2)
            if not self._heard:
                await anyio.sleep(_SILENT_SECONDS / 2)
            if not self._heard:
                raise ConnectionError(f"it has been silent for {_SILENT_SECONDS:.0f} s")

    async def _read(self, stream: WorkerStream) -> None:
        async for message in stream:
            self._heard = True
            if message.step is not None:
                self._deliver(message.step)
            elif message.verdict is not None:
                self._settle(message.verdict)
            elif message.heartbeat is not None:
                self.heartbeat = message.heartbeat
        raise ConnectionError("the worker closed it")

    def _deliver(self, message: messages.Step) -> None:
        step = wire.decode_step(message)
        step.received = time.monotonic()
        for token in step:
            if inbox := self._inboxes.get(token.request_id):
                inbox.tokens.append(token)
                inbox.notify()
                if token.finish:
                    del self._inboxes[token.request_id]

    def _settle(self, verdict: messages.Verdict) -> None:
        if inbox := self._inboxes.get(verdict.request_id):
            inbox.accepted = verdict.rejection is None
            if verdict.rejection is not None:
                inbox.error = wire.decode_rejection(verdict.rejection)
            if verdict.request_id >= _FIRST_COMMAND_ID:
                del self._inboxes[verdict.request_id]
            inbox.notify()
