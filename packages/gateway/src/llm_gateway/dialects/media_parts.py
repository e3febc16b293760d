"""The content parts that carry media, in each dialect. A new modality adds its parts here.

The other dialects' parts are translated into chat's, which the modality's processor reads.
"""

from typing import Any

from llm_gateway.dialects.places import Placed

CHAT_MEDIA = ("image_url", "image", "image_pil")
RESPONSES_MEDIA = ("input_image", "image_url")
MESSAGES_MEDIA = ("image",)
OTHER_PARTS_REFUSED = "This server reads only text, and images as data or by URL."

_ALL_MEDIA = (*CHAT_MEDIA, *RESPONSES_MEDIA, *MESSAGES_MEDIA)
_NESTS = ("messages", "input", "content", "output", "system", "source")


def has_media(value: object, depth: int = 13) -> bool:
    """Whether a request's body, in any dialect, or a piece of one has a media part."""
    if isinstance(value, dict):
        if value.get("type") in _ALL_MEDIA:
            return True
        value = [value.get(key) for key in _NESTS]
    return depth > 0 and isinstance(value, list) and any(has_media(v, depth - 1) for v in value)


def from_responses_part(part: Any, place: str) -> Any:
    """The chat part for a media part of Responses. Any other part is returned as it is."""
    match part:
        case {"type": "input_image", "image_url": {"url": str(url)} | str(url)}:
            return _image_part(url, place)
        case {"type": "input_image"}:
            return Placed(part | {"type": "image_url"}, place)
    return part


def from_messages_block(block: Any, place: str) -> Any:
    """The chat part for a media block of Messages. Any other block is returned as it is."""
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return _image_part(f"data:;base64,{data}", place)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return _image_part(url, place)
        case {"type": "image", "source": {"type": "file"}}:
            return {"type": "image_file"}  # no file is stored here, so no model can read it
    return block


def _image_part(url: str, place: str) -> Placed:
    return Placed({"type": "image_url", "image_url": url}, place)
