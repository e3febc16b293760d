"""The commands that an engine takes besides requests, their replies, and the bytes of both.

To add one, declare its struct here and give it a handler in `llm_engine/commands/`.
"""

import typing
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import msgspec

from llm_proto.errors import InvalidRequest
from llm_proto.transport.codec import ProtocolError


class Reply(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """The result of a command that succeeded."""


ReplyT = TypeVar("ReplyT", bound=Reply)
T = TypeVar("T")


class Command(msgspec.Struct, Generic[ReplyT], frozen=True, tag=True, forbid_unknown_fields=True):
    """An order to an engine. The type argument is its reply, and the class's name its tag."""


class PrefixCacheReset(Reply, frozen=True):
    """Confirms that requests submitted from now on find none of the earlier blocks."""


class ResetPrefixCache(Command[PrefixCacheReset], frozen=True):
    """Empties the prefix cache of one tenant or, with None, of all."""

    tenant: str | None = None


class LoraLoaded(Reply, frozen=True):
    """Confirms that every rank has read the adapter, and that it fits the model."""


class LoadLora(Command[LoraLoaded], frozen=True):
    """Reads a LoRA adapter into host memory. Files with another digest are refused."""

    digest: str
    source: str  # a folder, or a hub name
    revision: str | None = None


class _Tagged(msgspec.Struct):
    type: str


def encode_command(command: Command[Any]) -> bytes:
    """Encode a command. Raises `InvalidRequest` if its text is not Unicode, as a path may be."""
    try:
        return msgspec.msgpack.encode(command)
    except UnicodeEncodeError as error:
        name = type(command).__name__
        raise InvalidRequest(f"{name}: {error.object[:300]!r} is not valid Unicode.") from None


def decode_command(data: bytes) -> Command[Any]:
    """Decode a command. Damage raises `ProtocolError`, and an unknown kind `InvalidRequest`."""
    name = _decode(data, _Tagged, "command").type
    for kind in _subclasses(Command):
        if kind.__name__ == name:
            return _decode(data, kind, name)
    raise unknown_command(name)


def unknown_command(name: str) -> InvalidRequest:
    return InvalidRequest(f"This worker does not know the command {name[:100]!r}.")


def encode_reply(reply: Reply) -> bytes:
    return msgspec.msgpack.encode(reply)


def decode_reply(command: Command[ReplyT], data: bytes) -> ReplyT:
    """Decode a reply of the type that `command` declares, or raise `ProtocolError`."""
    (kind,) = typing.get_args(command.__orig_bases__[0])  # type: ignore[attr-defined]
    reply: ReplyT = _decode(data, kind, kind.__name__)
    return reply


def _subclasses(base: type[T]) -> Iterator[type[T]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def _decode(data: bytes, kind: type[T], name: str) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ProtocolError(f"its bytes are no {name}") from None
