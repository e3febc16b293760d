"""The parts of a message that are images."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from PIL.Image import Image as PilImage

from llm_proto.errors import InvalidRequest


class Source(NamedTuple):
    content: str | bytes | PilImage  # a URL, a file's bytes, or a picture
    place: str  # in the request, as in messages[0].content[1]

    def refusal(self, cause: str) -> InvalidRequest:
        field = self.place.partition("[")[0]
        return InvalidRequest(f"{self.place}: {cause}.", field, "invalid_image")


def image_in(part: Any) -> Source | str | bytes | PilImage | None:
    """A `Source` stands in a message that was translated, and so has moved."""
    match part:
        case (
            {"type": "image_url", "image_url": {"url": content} | content}
            | {"type": "image_pil", "image_pil": content}
            | {"type": "image", "image": content}
        ) if isinstance(content, Source | str | bytes | PilImage):
            return content
    return None


def find_images(messages: Sequence[Any]) -> Iterator[Source]:
    for i, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        for j, part in enumerate(content if isinstance(content, list) else ()):
            if isinstance(image := image_in(part), Source):
                yield image
            elif image is not None:
                yield Source(image, f"messages[{i}].content[{j}]")


ImageSource = Source
