"""Messages to and from bytes, so that every field that arrives has its declared type.

betterproto2's own parser takes a message that is cut short, and leaves a number where bytes
belong. So protobuf's native parser reads, which is also faster, and its result is copied over.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import betterproto2
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpclib.encoding.base import CodecBase

M = TypeVar("M")


class ProtocolError(ValueError):
    """What a peer has sent is no message, or breaks the protocol. The text names the cause."""


def parse(kind: type[M], data: bytes) -> M:
    """Of betterproto2's kinds or protobuf's. A field of the wrong wire type counts as unknown."""
    try:
        message: M = _parser(kind)(data)  # type: ignore[arg-type]
    except DecodeError:
        raise ProtocolError(f"its bytes are no {kind.__name__}") from None
    return message


class Codec(CodecBase):
    """A sender may encode a message itself, to see a failure before it shares a stream's fate."""

    __content_subtype__ = "proto"

    def encode(self, message: Any, message_type: Any) -> bytes:
        return message if isinstance(message, bytes) else message.SerializeToString()

    def decode(self, data: bytes, message_type: Any) -> Any:
        return parse(message_type, data)


@functools.cache
def _parser(kind: Any) -> Callable[[bytes], Any]:
    if not issubclass(kind, betterproto2.Message):
        return kind.FromString  # type: ignore[no-any-return]
    read, copy = GetMessageClass(kind.DESCRIPTOR).FromString, _copier(kind)
    return lambda data: copy(read(data))


def _copier(kind: Any) -> Callable[[Any], Any]:
    copiers = {field: _field_copier(kind, field) for field in kind.DESCRIPTOR.fields}
    return lambda native: kind(
        **{field.name: copiers[field](value) for field, value in native.ListFields()}
    )


def _field_copier(owner: Any, field: FieldDescriptor) -> Callable[[Any], Any]:
    if (inner := field.message_type) is None:
        return list if field.is_repeated else lambda value: value
    if inner.GetOptions().map_entry:
        copy = _field_copier(owner, inner.fields_by_name["value"])
        return lambda values: {key: copy(value) for key, value in values.items()}
    copy = _copier(getattr(sys.modules[owner.__module__], inner.name))
    return (lambda values: list(map(copy, values))) if field.is_repeated else copy
