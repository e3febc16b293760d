"""A client's control connection, which keeps itself open on a thread of its own."""

import asyncio
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import structlog
from grpclib.client import Channel, UnaryUnaryMethod

from llm_kvstore import protocol
from llm_kvstore.protocol import Deadline, messages
from llm_proto.transport import channel, trust
from llm_proto.transport.addresses import Address
from llm_proto.transport.codec import ProtocolError
from llm_proto.transport.grpclib_internals import receive

log = structlog.get_logger()

_MOST_CALLS = 64  # a connection has 100 streams
_PING_SECONDS, _OPEN_SECONDS = 0.5, 3.0


class StoreError(Exception):
    """The store is down or slow, or its answer is damaged."""


@dataclass(eq=False)
class StoreSession:
    """An authenticated connection to a store. It lasts until its first failure."""

    connection: Channel
    caller: messages.Caller
    welcome: messages.Welcome
    failure: "Future[str]" = field(default_factory=Future)

    def fail(self, error: Exception) -> StoreError:
        with suppress(InvalidStateError):  # it has failed before
            self.failure.set_result(channel.cause_of(error))
        return StoreError(channel.cause_of(error))


class StoreClient:
    """Calls a store from any thread. While the store is not known to answer, calls fail at once.

    With no token, a store on loopback must be this user's, unless the client `trusts_anyone`.
    """

    def __init__(self, address: Address, token: str | None, trusts_anyone: bool = False) -> None:
        self.address = address
        self.checks_user = token is None and not trusts_anyone
        self._token = token
        self._session: StoreSession | None = None
        self._attempts = 0  # to connect, that have ended either way
        self._changed = threading.Condition()
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="kvstore", daemon=True).start()
        self._keeper = asyncio.run_coroutine_threadsafe(self._keep_open(), self._loop)

    def close(self) -> None:
        self._keeper.cancel()

    @property
    def is_up(self) -> bool:
        return self._session is not None and not self._session.failure.done()

    def wait_for_attempt(self) -> None:
        """Wait until the store is up, or an attempt that began after this call has failed."""
        seconds = 2 * (_OPEN_SECONDS + _PING_SECONDS)
        with self._changed:
            enough = self._attempts + 2  # one may be under way
            self._changed.wait_for(lambda: self.is_up or self._attempts >= enough, seconds)

    def session(self) -> StoreSession:
        if (session := self._session) is None or session.failure.done():
            raise StoreError("it is not connected")
        return session

    def lookup(
        self, keys: Sequence[bytes], deadline: Deadline, trace: str = ""
    ) -> Future[messages.Grant]:
        """Ask how many of the keys are there, from the first on. That is the grant's `count`."""
        ask = messages.Ask(keys=b"".join(keys[: protocol.MOST_KEYS]), traceparent=trace)
        return self.call(self.session(), "Lookup", ask, deadline)

    def has(self, keys: Sequence[bytes], deadline: Deadline) -> Future[messages.Grant]:
        """Ask which of the keys are there. The grant's `found` has a byte for each."""
        ask = messages.Ask(keys=b"".join(keys), each=True)
        return self.call(self.session(), "Lookup", ask, deadline)

    def call(
        self, session: StoreSession, method: str, ask: messages.Ask, deadline: Deadline
    ) -> Future[messages.Grant]:
        """Start a call of the store's. The future raises only `StoreError`."""
        return asyncio.run_coroutine_threadsafe(
            self._ask(session, method, ask, deadline), self._loop
        )

    async def _ask(
        self, session: StoreSession, method: str, ask: messages.Ask, deadline: Deadline
    ) -> messages.Grant:
        ask.caller.CopyFrom(session.caller)
        try:
            async with asyncio.timeout(deadline.left()), self._calls:
                grant: messages.Grant = await _call(session.connection, method, ask, messages.Grant)
            if grant.count > len(ask.keys) // protocol.KEY_BYTES:
                raise ProtocolError("it grants more than was asked")
        except Exception as error:
            raise session.fail(error) from None
        return grant

    async def _keep_open(self) -> None:
        cause = None
        while True:
            connection = channel.GuardedChannel(self.address, checks_user=self.checks_user)
            try:  # in a task of its own, since grpclib leaves a task that it interrupts cancelled
                await asyncio.create_task(self._use(connection))
            except Exception as error:
                if cause is None or self._session is not None:
                    cause = channel.cause_of(error)
                    log.warning("kv store unavailable", address=str(self.address), cause=cause)
            finally:
                self._session = None
                connection.close()
            self._count_attempt()
            await asyncio.sleep(_PING_SECONDS)

    def _count_attempt(self) -> None:
        with self._changed:
            self._attempts += 1
            self._changed.notify_all()

    async def _use(self, connection: Channel) -> None:
        async with asyncio.timeout(_OPEN_SECONDS):
            self._session = session = await self._open(connection)
        log.info("kv store connected", address=str(self.address))
        self._count_attempt()
        while not session.failure.done():
            await asyncio.sleep(_PING_SECONDS)
            with suppress(StoreError):
                await self._ask(session, "Lookup", messages.Ask(), Deadline(_OPEN_SECONDS))
        raise StoreError(session.failure.result())

    async def _open(self, connection: Channel) -> StoreSession:
        caller = messages.Caller(nonce=secrets.token_bytes(trust.NONCE_BYTES))
        greeting = await _call(connection, "Greet", caller, messages.Greeting)
        if (version := greeting.protocol_version) != protocol.VERSION:
            raise StoreError(f"it speaks protocol {version}, and the worker {protocol.VERSION}")
        nonces = caller.nonce, greeting.nonce
        caller.proof = trust.prove(self._token, "client", nonces) if self._token else b""
        welcome = await _call(connection, "Open", caller, messages.Welcome)
        if self._token and not trust.is_proved(welcome.proof, self._token, "store", nonces):
            raise StoreError("it does not have the worker's token")
        return StoreSession(connection, caller, welcome)


async def _call(connection: Channel, method: str, request: Any, reply: type) -> Any:
    call = UnaryUnaryMethod[Any, Any](connection, protocol.ROUTE + method, type(request), reply)
    if (answer := await receive(partial(call, request))) is None:
        raise ProtocolError("it is missing")
    return answer
