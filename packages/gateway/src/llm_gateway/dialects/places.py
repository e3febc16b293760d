"""Makes errors name places in the request as it was sent, and not in its translation."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llm_proto.errors import InvalidRequest

_STEP = re.compile(r"(?:^|\.)(?P<key>\w+)|\[(?P<index>\d+)\]")


class Placed(dict[str, Any]):
    """An object of a translated request, with the place that it came from, as in input[3]."""

    def __init__(self, fields: Mapping[str, Any], place: str = "") -> None:
        super().__init__(fields)
        self.place = place


def field_of(place: str) -> str:
    """The field of the request that has this place."""
    return place.partition("[")[0].partition(".")[0]


@contextmanager
def relocating(translated: Mapping[str, Any]) -> Iterator[None]:
    """Rewrites the path that an error begins with, by the last `Placed` object along it."""
    try:
        yield
    except InvalidRequest as error:
        raise _relocated(error, translated) from None


def _relocated(error: InvalidRequest, value: Any) -> InvalidRequest:
    message, end = str(error), 0
    while step := _STEP.match(message, end):
        try:
            value, end = value[step["key"] or int(step["index"])], step.end()
        except (LookupError, TypeError):
            break
        if isinstance(value, Placed):
            error = InvalidRequest(value.place + message[end:], field_of(value.place), error.code)
    return error
