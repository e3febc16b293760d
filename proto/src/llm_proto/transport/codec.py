"""Converts protobuf messages to and from the bytes that gRPC carries."""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from grpclib.encoding.base import CodecBase

M = TypeVar("M", bound=Message)


class ProtocolError(ValueError):
    """What a peer has sent is no message, or breaks the protocol. The text names the cause."""


def parse(kind: type[M], data: bytes) -> M:
    """Parse a message, or raise `ProtocolError`. A field of the wrong wire type is skipped."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ProtocolError(f"its bytes are no {kind.__name__}") from None


class Codec(CodecBase):
    """The codec of all our channels and servers.

    Bytes pass through, so that a sender can check a message before it enters a shared stream.
    """

    __content_subtype__ = "proto"

    def encode(self, message: Any, message_type: Any) -> bytes:
        return message if isinstance(message, bytes) else message.SerializeToString()

    def decode(self, data: bytes, message_type: Any) -> Any:
        return parse(message_type, data)
