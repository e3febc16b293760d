"""Opens a stream to a worker, and makes sure who is at its other end."""

import dataclasses
import secrets
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
import grpclib.client
from grpclib.const import Cardinality

from llm_gateway.fleet.checks import check_welcome
from llm_gateway.settings import ServiceSettings
from llm_proto import wire
from llm_proto.errors import SetupError
from llm_proto.transport import channel, trust
from llm_proto.transport.addresses import Address
from llm_proto.transport.channel import GuardedChannel
from llm_proto.transport.grpclib_internals import receive, send_first
from llm_proto.wire import messages

WorkerStream = grpclib.client.Stream[bytes, messages.WorkerMessage]


class WorkerRefused(Exception):
    """A worker has answered, but must not be used."""


@dataclasses.dataclass(frozen=True)
class WorkerDialer:
    """Opens authenticated streams to one worker's address."""

    address: Address
    token: str | None
    tls: ssl.SSLContext | None = None
    name: str | None = None  # that its certificate must have

    @asynccontextmanager
    async def connect(
        self, seconds: float, link_id: bytes = b""
    ) -> AsyncIterator[tuple[WorkerStream, messages.Welcome]]:
        """Open a stream and shake hands. Raises `TimeoutError` if that takes over `seconds`."""
        types = bytes, messages.WorkerMessage
        is_unproved = self.token is None and self.tls is None
        async with (
            GuardedChannel(
                self.address, self.tls, self.name, checks_user=is_unproved
            ) as connection,
            connection.request(channel.CONNECT_ROUTE, Cardinality.STREAM_STREAM, *types) as stream,
        ):
            welcome = None
            with anyio.move_on_after(seconds):
                welcome = await self._greet(stream, link_id)
            if welcome is None:
                raise TimeoutError("it did not answer")
            yield stream, welcome
            await stream.cancel()

    async def _greet(self, stream: WorkerStream, link_id: bytes) -> messages.Welcome:
        nonces = secrets.token_bytes(trust.NONCE_BYTES), b""
        hello = messages.Hello(
            protocol_version=wire.PROTOCOL_VERSION, nonce=nonces[0], link_id=link_id
        )
        reply = await _ask(stream, messages.GatewayMessage(hello=hello))
        if reply.HasField("challenge"):
            if self.token is None:
                raise WorkerRefused(
                    f"it has a token, so set {trust.TOKEN_VARIABLE} or --worker-token"
                )
            nonces = nonces[0], reply.challenge.nonce
            proof = messages.Proof(digest=trust.prove(self.token, "gateway", nonces))
            reply = await _ask(stream, messages.GatewayMessage(proof=proof))
        if (welcome := reply.welcome).protocol_version != wire.PROTOCOL_VERSION:
            theirs = welcome.protocol_version if reply.HasField("welcome") else "another"
            raise WorkerRefused(
                f"it speaks protocol {theirs}, and the gateway {wire.PROTOCOL_VERSION}"
            )
        if self.token and not trust.is_proved(welcome.proof.digest, self.token, "worker", nonces):
            raise WorkerRefused("it does not have the gateway's token")
        check_welcome(welcome)
        return welcome


async def _ask(stream: WorkerStream, message: messages.GatewayMessage) -> messages.WorkerMessage:
    try:
        await send_first(partial(stream.send_message, message.SerializeToString()))
    except trust.Untrusted as error:
        raise WorkerRefused(str(error)) from None
    if (reply := await receive(stream.recv_message)) is None:
        await stream.end()
        await stream.recv_trailing_metadata()  # raises the worker's reason
        raise ConnectionResetError("it closed the stream")
    return reply


def worker_tls(settings: ServiceSettings) -> ssl.SSLContext | None:
    if settings.worker_ca_certs is None:
        if settings.worker_certfile or settings.worker_keyfile:
            raise SetupError("--worker-certfile and --worker-keyfile need --worker-ca-certs.")
        return None
    try:
        context = ssl.create_default_context(cafile=settings.worker_ca_certs)
        if settings.worker_certfile:
            context.load_cert_chain(settings.worker_certfile, settings.worker_keyfile, password="")
    except OSError as error:
        raise SetupError(f"Cannot load the files of the --worker TLS flags: {error}.") from None
    context.set_alpn_protocols(["h2"])
    return context
