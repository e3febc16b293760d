"""The parts of a message that are images."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from PIL.Image import Image as PilImage

from llm_text.media.source import MediaSource, find_sources


class ImageSource(MediaSource):
    """An image of a request: a URL, a file's bytes, or a PIL image."""

    __slots__ = ()

    def __new__(cls, content: str | bytes | PilImage, place: str, modality: str = "image") -> Self:
        return super().__new__(cls, content, place, modality)


def image_in(part: Any) -> MediaSource | str | bytes | PilImage | None:
    """The content of a message's part, or None unless it is an image."""
    match part:
        case (
            {"type": "image_url", "image_url": {"url": content} | content}
            | {"type": "image_pil", "image_pil": content}
            | {"type": "image", "image": content}
        ) if isinstance(content, MediaSource | str | bytes | PilImage):
            return content
    return None


def find_images(messages: Sequence[Any]) -> Iterator[ImageSource]:
    """The images in a conversation, in order, whatever the model."""
    for source in find_sources(messages, {"image": image_in}):
        yield ImageSource._make(source)
