"""A media item as a request gives it, and the search for such items in messages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llm_proto.errors import InvalidRequest

MAX_FILE_BYTES = 32 * 2**20

# Given a part of a message, returns what it holds of one modality, or None.
PartReader = Callable[[Any], object]


def modality_of(part: Any) -> str | None:
    """The usual modality that a part's type names in any dialect, whether or not it is taken."""
    kind = str(part.get("type")) if isinstance(part, Mapping) else ""
    return next((name for name in ("image", "audio", "video") if name in kind), None)


class MediaSource(NamedTuple):
    """One item of a request, before it is fetched or decoded."""

    content: object  # a URL, a file's bytes, or a value that its processor knows
    place: str  # in the request, as in messages[0].content[1]
    modality: str

    def refusal(self, cause: str) -> InvalidRequest:
        field = self.place.partition("[")[0]
        return InvalidRequest(f"{self.place}: {cause}.", field, f"invalid_{self.modality}")

    def check_file_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise self.refusal(f"the {self.modality} is over the limit of {MAX_FILE_BYTES:,} bytes")


def find_sources(
    messages: Sequence[Any], readers: Mapping[str, PartReader]
) -> Iterator[MediaSource]:
    """The items in a conversation, in order. `readers` are by modality.

    A message that was translated from another dialect has moved, so its parts may hold sources
    that already name their places.
    """
    for i, message in enumerate(messages):
        parts = message.get("content") if isinstance(message, Mapping) else None
        for j, part in enumerate(parts if isinstance(parts, list) else ()):
            for modality, read in readers.items():
                if isinstance(content := read(part), MediaSource):
                    yield content
                elif content is not None:
                    yield MediaSource(content, f"messages[{i}].content[{j}]", modality)
