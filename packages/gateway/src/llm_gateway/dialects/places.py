"""Makes errors name places in the request as it was sent, and not in its translation."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llm_proto.errors import InvalidRequest

_STEP = re.compile(r"(?:^|\.)(?P<key>\w+)|\[(?P<index>\d+)\]")


class Placed(dict[str, Any]):
    """An object of a translated request, with the place that it came from, as in input[3]."""

    def __init__(self, fields: Mapping[str, Any], place: str) -> None:
        super().__init__(fields)
        self.place = place


class Kept(Placed):
    """The same within chat, where others may be left out. A translation may come on top of that."""


def field_of(place: str) -> str:
    """The field of the request that has this place."""
    return re.split(r"[\[.:]", place, maxsplit=1)[0]


@contextmanager
def relocating(translated: Mapping[str, Any], kind: type[Placed] = Placed) -> Iterator[None]:
    """Rewrites the path that an error begins with, by the last object of `kind` along it."""
    try:
        yield
    except InvalidRequest as error:
        if (message := place_of(str(error), translated, kind)) == str(error):
            raise
        raise InvalidRequest(message, field_of(message), error.code) from None


def place_of(path: str, value: Any, kind: type[Placed]) -> str:
    """A path into a translated request, as it was before. Any text may follow the path."""
    place, end = path, 0
    while step := _STEP.match(path, end):
        try:
            value, end = value[step["key"] or int(step["index"])], step.end()
        except (LookupError, TypeError):
            break
        if type(value) is kind:
            place = value.place + path[end:]
    return place
