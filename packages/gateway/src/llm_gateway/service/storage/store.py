"""The response store, as the event loop sees it."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import anyio
import structlog

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.responses.history import Exchange, History
from llm_gateway.dialects.responses.input_items import is_reference
from llm_gateway.dialects.responses.translation import InputOptions
from llm_gateway.service.storage.backend import Backend, RecordTooLarge
from llm_gateway.service.storage.records import UnreadableRecord
from llm_gateway.service.storage.responses import Responses
from llm_gateway.service.storage.tenant_records import TenantRecords
from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.validation.fields import parse_fields

log = structlog.get_logger()
T = TypeVar("T")

_THREADS = 8
_QUEUE_SECONDS = 10.0  # for one of them, while the database hangs


class Recalled(NamedTuple):
    """A request with what the store has added to it."""

    body: Json
    history: History
    size: int  # in bytes


class ResponseStore:
    """Does the work on stored responses on threads of its own, and words the backend's failures."""

    def __init__(self, backend: Backend, most_request_bytes: int) -> None:
        self._backend, self._most_bytes = backend, most_request_bytes
        self._threads = anyio.CapacityLimiter(_THREADS)

    async def recall(self, tenant: str, body: Json, size: int) -> Recalled:
        """Find the stored items that a Responses request of `size` bytes names."""
        options = parse_fields(InputOptions, body)
        is_linked = options.previous_response_id or options.conversation
        if not is_linked and not any(map(is_reference, options.items)):
            return Recalled(body, History(tenant), size)

        def work(records: TenantRecords) -> Recalled:
            history, items = Responses(records).recall(options)
            return Recalled(body | {"input": items}, history, records.size)

        return await self.run(tenant, work, size)

    async def keep(self, exchange: Exchange) -> None:
        await self.run(exchange.history.tenant, lambda records: Responses(records).keep(exchange))

    async def run(self, tenant: str, work: Callable[[TenantRecords], T], size: int = 0) -> T:
        """Do some work on a tenant's records, for a request of `size` bytes."""
        records = TenantRecords(self._backend, tenant, size, self._most_bytes)
        try:
            with anyio.fail_after(_QUEUE_SECONDS):  # work that has begun is never abandoned
                return await anyio.to_thread.run_sync(work, records, limiter=self._threads)
        except RecordTooLarge:
            raise InvalidRequest(
                "store: this is more than the whole response store holds. Send the conversation "
                "as input with store false, or raise the server's --response-store-size.",
                "store",
            ) from None
        except (OSError, UnreadableRecord) as error:
            log.warning("the response store has failed", error=str(error) or "it is too slow")
            message = (
                f"A stored record cannot be read: {error}. Send the whole conversation as input."
                if isinstance(error, UnreadableRecord)
                else "The response store has failed; the gateway's log has the cause. A request "
                "with store false and no stored items does not need it."
            )
            raise Unavailable(message, "response_store") from None
