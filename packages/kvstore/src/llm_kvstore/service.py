"""The store's gRPC service."""

import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Stream

from llm_kvstore import protocol
from llm_kvstore.bulk import BulkServer
from llm_kvstore.protocol import messages
from llm_kvstore.store import Store
from llm_proto.hashes import split_hashes
from llm_proto.observability.traces import TraceContext, Tracer
from llm_proto.transport import trust
from llm_proto.transport.codec import ProtocolError

MESSAGE_BYTES = 2**22


class StoreService:
    """Authenticates clients, answers their lookups, and grants leases for the bulk path."""

    def __init__(self, store: Store, bulk: BulkServer, token: str | None, tracer: Tracer) -> None:
        self._store = store
        self._bulk = bulk
        self._token = token
        self._tracer = tracer
        self._nonce = secrets.token_bytes(trust.NONCE_BYTES)

    def __mapping__(self) -> dict[str, Handler]:
        methods: list[tuple[str, Callable[[Any], object], type, type]] = [
            ("Greet", self._greet, messages.Caller, messages.Greeting),
            ("Open", self._open, messages.Caller, messages.Welcome),
        ]
        for name, grant in (("Lookup", self._lookup), ("Get", self._get), ("Put", self._put)):
            methods.append((name, partial(self._grant, name, grant), messages.Ask, messages.Grant))
        return {
            protocol.ROUTE + name: Handler(partial(_handle, run), Cardinality.UNARY_UNARY, *types)
            for name, run, *types in methods
        }

    def _greet(self, _: messages.Caller) -> messages.Greeting:
        return messages.Greeting(protocol_version=protocol.VERSION, nonce=self._nonce)

    def _open(self, caller: messages.Caller) -> messages.Welcome:
        self._check(caller)
        proof = self._token and trust.prove(self._token, "store", (caller.nonce, self._nonce))
        return messages.Welcome(
            proof=proof or b"", bulk_port=self._bulk.port, bulk_name=self._bulk.name
        )

    def _check(self, caller: messages.Caller) -> None:
        nonces = caller.nonce, self._nonce
        if self._token and not trust.is_proved(caller.proof, self._token, "client", nonces):
            raise GRPCError(Status.UNAUTHENTICATED, "the store has another token")

    def _grant(
        self,
        name: str,
        grant: Callable[[list[bytes], messages.Ask], messages.Grant],
        ask: messages.Ask,
    ) -> messages.Grant:
        self._check(ask.caller)
        began, keys = time.monotonic(), split_hashes(ask.keys)
        if len(keys) > protocol.MOST_KEYS:
            raise ProtocolError(f"it has over {protocol.MOST_KEYS:,} keys")
        if name != "Lookup" and not 0 < ask.size * len(keys) <= protocol.MOST_LEASED_BYTES:
            raise ProtocolError(f"a lease is for 1 to {protocol.MOST_LEASED_BYTES:,} bytes")
        granted = grant(keys, ask)
        if (parent := TraceContext(ask.traceparent)).trace_id:
            counts = {
                "throughline.blocks.asked": len(keys),
                "throughline.blocks.granted": granted.count,
            }
            self._tracer.start(f"kvstore_{name.lower()}", parent, began, is_server=True).end(counts)
        return granted

    def _lookup(self, keys: list[bytes], ask: messages.Ask) -> messages.Grant:
        if ask.each:
            return messages.Grant(found=bytes(self._store.has(keys)))
        return messages.Grant(count=self._store.lookup(keys))

    def _get(self, keys: list[bytes], ask: messages.Ask) -> messages.Grant:
        lease = self._store.get(keys, ask.size)
        digests = b"".join(block.digest for block in lease.blocks)
        return messages.Grant(count=len(lease.blocks), lease=lease.id, digests=digests)

    def _put(self, keys: list[bytes], ask: messages.Ask) -> messages.Grant:
        if len(digests := split_hashes(ask.digests, protocol.DIGEST_BYTES)) != len(keys):
            raise ProtocolError("it has not one digest for each key")
        lease = self._store.put(keys, digests, ask.size)
        return messages.Grant(count=len(lease.blocks), lease=lease.id)


async def _handle(run: Callable[[Any], object], stream: Stream[Any, Any]) -> None:
    request = await stream.recv_message()
    await stream.send_message(await anyio.to_thread.run_sync(run, request))  # a tier may be slow
