"""Who may use a worker: where it listens, its TLS, and the opening of a gateway's stream."""

import secrets
import ssl

import anyio
from grpclib import GRPCError, Status
from grpclib.server import Stream

from llm_engine.worker.settings import WorkerSettings
from llm_proto import wire
from llm_proto.errors import SetupError
from llm_proto.transport import channel, trust
from llm_proto.transport.addresses import Address
from llm_proto.transport.grpclib_internals import limit_size
from llm_proto.wire import messages

GatewayStream = Stream[messages.GatewayMessage, messages.WorkerMessage]

_HANDSHAKE_SECONDS = 10.0
HANDSHAKE_BYTES = 2**12  # the most that anyone may send before it is let in


class WorkerListener:
    """The worker's socket, TLS and handshake.

    It binds at once, so that a bad address fails before the model loads.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self._token = trust.find_token(settings.worker_token)
        self.tls = _tls_context(settings)
        is_guarded = self._token or settings.ssl_ca_certs or settings.allow_unauthenticated
        self.own_user_only = not is_guarded
        self.socket = trust.listen(settings.listen, bool(is_guarded))
        self.address = Address.of(self.socket)

    async def handshake(self, stream: GatewayStream, welcome: messages.Welcome) -> messages.Hello:
        """Check a gateway's version and token, and welcome it. Raises `GRPCError` to refuse it."""
        with anyio.move_on_after(_HANDSHAKE_SECONDS):
            first = await stream.recv_message()
            hello = first.hello if first else messages.Hello()
            if hello.protocol_version != wire.PROTOCOL_VERSION:
                raise GRPCError(
                    Status.FAILED_PRECONDITION,
                    f"the worker speaks protocol {wire.PROTOCOL_VERSION}, and the gateway "
                    f"{hello.protocol_version}",
                )
            reply = messages.WorkerMessage(welcome=welcome)  # a copy, for this gateway's proof
            if self._token is not None:
                reply.welcome.proof.digest = await _exchange_proofs(
                    stream, self._token, hello.nonce
                )
            await stream.send_message(reply)
            limit_size(stream, channel.WORKER_MESSAGE_BYTES)
            return hello
        raise GRPCError(Status.DEADLINE_EXCEEDED, "the gateway did not greet the worker in time")


async def _exchange_proofs(stream: GatewayStream, token: str, theirs: bytes) -> bytes:
    """Check the gateway's proof, and return the worker's.

    The gateway goes first, so that a stranger gets nothing to guess the token from.
    """
    nonces = theirs, secrets.token_bytes(trust.NONCE_BYTES)
    await stream.send_message(messages.WorkerMessage(challenge=messages.Challenge(nonce=nonces[1])))
    reply = await stream.recv_message()
    if not trust.is_proved(reply and reply.proof.digest, token, "gateway", nonces):
        raise GRPCError(Status.UNAUTHENTICATED, "the worker has another token")
    return trust.prove(token, "worker", nonces)


def _tls_context(settings: WorkerSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile or settings.ssl_ca_certs:
            raise SetupError("The other --ssl flags need --ssl-certfile.")
        return None
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=settings.ssl_ca_certs)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise SetupError(f"Cannot load the files of the --ssl flags: {error}.") from None
    context.verify_mode = ssl.CERT_REQUIRED if settings.ssl_ca_certs else ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    return context
