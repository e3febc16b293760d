"""Reads the members of a request's nested objects."""

from typing import Any

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.places import field_of
from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import checked


def member(owner: Json, key: str, kind: Any, place: str) -> Any:
    """The checked value under `key` in the object at `place`."""
    try:
        return checked(f"{place}.{key}", owner.get(key), kind)
    except InvalidRequest as error:
        raise InvalidRequest(str(error), field_of(place)) from None


def placed(objects: list[Json], place: str) -> list[tuple[Json, str]]:
    """Each object of the list at `place`, with its own place."""
    return [(one, f"{place}[{i}]") for i, one in enumerate(objects)]


def members(owner: Json, key: str, place: str) -> list[tuple[Json, str]]:
    """The objects in the list under `key`, which may be absent, with their places."""
    return placed(member(owner, key, list[Json] | None, place) or [], f"{place}.{key}")
