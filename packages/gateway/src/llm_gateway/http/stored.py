"""The routes of stored responses and conversations."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.json_text import encode_json
from llm_gateway.dialects.rules import unsupported
from llm_gateway.http.bodies import decode_json, read_body
from llm_gateway.http.openapi import Endpoint
from llm_gateway.service.service import InferenceService
from llm_gateway.service.storage.conversations import (
    Conversations,
    ConversationUpdate,
    NewConversation,
    NewItems,
)
from llm_gateway.service.storage.ids import NotStored
from llm_gateway.service.storage.responses import Responses
from llm_gateway.service.storage.tenant_records import TenantRecords
from llm_gateway.transport.access import ApiKeys
from llm_proto.errors import InvalidRequest

_RESPONSE, _CONVERSATION = "/v1/responses/{response_id}", "/v1/conversations/{conversation_id}"
_ITEMS, _ITEM = f"{_CONVERSATION}/items", f"{_CONVERSATION}/items/{{item_id}}"
_PAGING = ("after", "limit", "order")
_LIMITS = {str(limit): limit for limit in range(1, 101)}


class _Call(NamedTuple):
    responses: Responses
    conversations: Conversations
    ids: tuple[str, ...]  # from its path
    query: Mapping[str, str]
    body: Json


class StoredRoutes:
    """Reads and changes what is stored for the caller's key."""

    def __init__(self, service: InferenceService, keys: ApiKeys) -> None:
        self._service, self._keys = service, keys
        route = self._endpoint
        self.endpoints = [
            route("GET", _RESPONSE, "A stored response.", _response),
            route("DELETE", _RESPONSE, "Delete it.", lambda c: c.responses.delete(*c.ids)),
            route(
                "GET",
                f"{_RESPONSE}/input_items",
                "The items that it answered.",
                lambda c: _page(c.responses.input_items(*c.ids), c.query),
                query=_PAGING,
            ),
            route(
                "POST",
                "/v1/conversations",
                "Start a conversation.",
                lambda c: c.conversations.create(c.body),
                (NewConversation,),
            ),
            route("GET", _CONVERSATION, "A conversation.", lambda c: c.conversations.get(*c.ids)),
            route(
                "POST",
                _CONVERSATION,
                "Replace its metadata.",
                lambda c: c.conversations.update(c.ids[0], c.body),
                (ConversationUpdate,),
            ),
            route("DELETE", _CONVERSATION, "Delete it.", lambda c: c.conversations.delete(*c.ids)),
            route(
                "GET",
                _ITEMS,
                "A conversation's items.",
                lambda c: _page(c.conversations.items(*c.ids), c.query),
                query=_PAGING,
            ),
            route(
                "POST",
                _ITEMS,
                "Add to them.",
                lambda c: _list(c.conversations.add_items(c.ids[0], c.body), has_more=False),
                (NewItems,),
            ),
            route("GET", _ITEM, "One item.", lambda c: c.conversations.item(*c.ids)),
            route("DELETE", _ITEM, "Delete it.", lambda c: c.conversations.delete_item(*c.ids)),
        ]

    def _endpoint(
        self,
        method: str,
        path: str,
        summary: str,
        answer: Callable[[_Call], object],
        fields: tuple[type, ...] = (),
        query: tuple[str, ...] = (),
    ) -> Endpoint:
        handler = functools.partial(self._handle, answer)
        return Endpoint(method, path, summary, handler, fields, query=query)

    async def _handle(self, answer: Callable[[_Call], object], request: Request) -> Response:
        if (store := self._service.store) is None:
            raise HTTPException(400, "Nothing is stored here: --response-store is none.")
        body = await read_body(request, self._service.max_request_bytes)
        ids, query = tuple(request.path_params.values()), request.query_params

        def work(records: TenantRecords) -> bytes:
            fields = decode_json(body) if body else {}
            call = _Call(Responses(records), Conversations(records), ids, query, fields)
            return encode_json(answer(call))

        tenant = self._keys.caller(request.headers.items()).tenant
        return Response(await store.run(tenant, work, len(body)), media_type="application/json")


def _response(call: _Call) -> object:
    if call.query.get("stream", "false").lower() != "false":
        raise unsupported("stream", "Only a background response could be streamed again.")
    return call.responses.get(*call.ids)


def _page(items: list[Json], query: Mapping[str, str]) -> Json:
    if (limit := _LIMITS.get(query.get("limit", "20"))) is None:
        raise InvalidRequest(f"limit: expected a number from 1 to {len(_LIMITS)}.", "limit")
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise InvalidRequest("order: expected asc or desc.", "order")
    items = items if order == "asc" else items[::-1]
    if after := query.get("after"):
        # The last, so that paging ends even if two requests at once have stored the same id.
        if (last := {item["id"]: i for i, item in enumerate(items)}.get(after)) is None:
            raise NotStored.of("item", after, "after")
        items = items[last + 1 :]
    return _list(items[:limit], len(items) > limit)


def _list(items: list[Json], has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {
        "object": "list",
        "data": items,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }
