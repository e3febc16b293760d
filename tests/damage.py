"""Damages messages and files at random, and sends the bytes as they are."""

import asyncio
import math
import struct
from contextlib import asynccontextmanager, suppress
from random import Random

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from grpclib import GRPCError, Status
from grpclib.const import Cardinality
from grpclib.encoding.base import CodecBase

from tests.effort import EFFORT
from tests.servers import PATIENCE

REFUSALS = {Status.INVALID_ARGUMENT, Status.RESOURCE_EXHAUSTED}

_WHOLES = [0, 1, 2, 3, 17, 255, 301, 2**16, *(2**n - i for n in (31, 32, 40, 63) for i in (0, 1))]
_WHOLES += [2**64 - 1, *(-number for number in _WHOLES)]
_REALS = [0.0, -1.0, 5e-324, 1e-30, 0.5, 1.0, 1e6, 3e38, math.inf, -math.inf, math.nan]
_TEXTS = ["", " ", "\0", "\n", "é😀", "{", "{}", "[]", "null", '"\\ud800"', "é" * 9000]
_PAYLOADS = {0: b"\x05", 1: bytes(8), 2: b"\x02\x08\x01", 5: bytes(4)}  # by wire type


def seeded(examples):
    """Runs a test so many times, each with another `random`. A failure names its seed."""

    def repeat(test):
        def run():
            for seed in range(examples * EFFORT):
                try:
                    test(Random(seed))
                except Exception as error:
                    error.add_note(f"The seed is {seed}.")
                    raise

        return run

    return repeat


def mangle(random, data):
    """Cuts it short, flips a bit, or puts other bytes somewhere."""
    if not data:
        return random.randbytes(random.randint(1, 9))
    at = random.randrange(len(data))
    head, flipped = data[:at], bytes([data[at] ^ 1 << random.randrange(8)])
    return random.choice(
        [
            head,
            head + flipped + data[at + 1 :],
            head + flipped + data[at + 1 :],
            head + random.randbytes(random.randint(1, 9)) + data[at + random.randint(0, 9) :],
        ]
    )


def damage(random, message):
    """The bytes of a message, either mangled or with a field or two that is wrong."""
    data = message.SerializeToString()
    if random.random() < 0.25:
        return mangle(random, data)
    copy = message.FromString(data)
    for _ in range(random.randint(1, 2)):
        _spoil(random, copy)
    return copy.SerializeToString(deterministic=True)


def maybe_damaged(random, message, chance):
    return damage(random, message) if random.random() < chance else message.SerializeToString()


def _spoil(random, message):
    present, fields = [field for field, _ in message.ListFields()], message.DESCRIPTOR.fields
    if not fields:
        return
    is_envelope = all(field.containing_oneof for field in fields)
    field = random.choice(present if present and (is_envelope or random.random() < 0.5) else fields)
    value, way = getattr(message, field.name), random.random()
    if way < 0.1:
        message.ClearField(field.name)
        kind, payload = random.choice([*_PAYLOADS.items()])
        with suppress(DecodeError):  # it happens to be the right type
            message.MergeFromString(_varint(field.number << 3 | kind) + payload)
    elif way < 0.2:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name["value"]
        if entry.message_type is None:
            _try(value.__setitem__, random.choice(_WHOLES), _other(random, entry, 0))
        else:
            _spoil(random, value[random.choice([*sorted(value), 99])])
    elif field.message_type:
        part = random.choice([*value] or [value.add()]) if field.is_repeated else value
        _spoil(random, part)
    elif field.is_repeated:
        old = value.pop() if value and random.random() < 0.7 else b""
        _try(value.append, _other(random, field, old))
    else:
        _try(setattr, message, field.name, _other(random, field, value))


def _other(random, field, old):
    match field.type:
        case FieldDescriptor.TYPE_BYTES:
            return _column(random, old)
        case FieldDescriptor.TYPE_STRING:
            return random.choice([*_TEXTS, old[: len(old) // 2] or "a"])
        case FieldDescriptor.TYPE_DOUBLE:
            return random.choice(_REALS)
        case FieldDescriptor.TYPE_BOOL:
            return not old
    return random.choice(_WHOLES)


def _column(random, old):
    """Of another length, or with a number that is far out of range."""
    width = random.choice([1, 4, 4, 8])
    at = random.randrange(len(old) // width or 1) * width
    number = (random.choice(_WHOLES) % 256**width).to_bytes(width, "little")
    if width > 1 and random.random() < 0.3:
        number = struct.pack("<d" if width == 8 else "<f", random.choice(_REALS))
    changed = old[:at] + number + old[at + width :]
    return random.choice([changed, changed, changed, old[:-width], old + number, old * 2])


def _try(change, *arguments):
    with suppress(ValueError):  # the field cannot hold it
        change(*arguments)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def frame(data):
    return b"\0" + len(data).to_bytes(4) + data


def spoiled(random, message):
    """What a call sends for a message, with damage to that or to its frame."""
    if random.random() < 0.25:
        return _bad_frame(random, message.SerializeToString())
    return frame(damage(random, message))


def _bad_frame(random, data):
    """It is missing, cut short, compressed, or not of the length that it states."""
    length = random.choice([0, len(data) // 2, len(data) + 1, 2**22, 2**28 + 1, 2**32 - 1])
    stated, whole = b"\0" + length.to_bytes(4) + data, frame(data)
    cut = whole[: random.randrange(len(whole))]
    return random.choice([b"", cut, b"\1" + whole[1:], stated, stated])


class Raw(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message, _):
        return message

    def decode(self, data, _):
        return data


@asynccontextmanager
async def opened(channel, route):
    """A call on a channel whose codec is `Raw`. Its `write` sends bytes with no framing."""
    call = channel.request(route, Cardinality.UNARY_STREAM, bytes, bytes)
    async with asyncio.timeout(PATIENCE), call as stream:
        await stream.send_request()

        async def write(data, end=False):
            stream._send_message_done = True
            await stream._stream.send_data(data, end_stream=end)

        stream.write = write
        yield stream
        await stream.cancel() if stream._stream.closable else None


async def status_of(channel, route, data, replies=math.inf):
    """Sends the bytes, and reads until the call ends or there are so many replies."""
    try:
        async with opened(channel, route) as stream:
            await stream.write(data, end=True)
            while replies and await stream.recv_message() is not None:
                replies -= 1
            if replies:
                await stream.recv_trailing_metadata()
    except GRPCError as error:
        return error.status
    return Status.OK
