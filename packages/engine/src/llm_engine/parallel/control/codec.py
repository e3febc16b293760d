"""Rank messages to and from MessagePack. It follows their annotations, and names no field.

An array is its type, its shape and its bytes. One that a message holds again, as the choices of a
request do their prompt and images, is only the number of its first place.
"""

from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_engine.models.lora import AdapterWeights
from llm_engine.parallel.control.messages import Message
from llm_proto.transport.codec import ProtocolError

# Numbers only: an array of objects would take a peer's bytes for pointers.
_DTYPES = {code: np.dtype(code) for code in "?bBhHiIlLqQefd"}


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=partial(_encode_value, {}))


def _encode_value(arrays: dict[int, int], value: object) -> object:
    """Encode a value that msgspec cannot. `arrays` numbers the arrays so far, by their ids."""
    if isinstance(value, np.ndarray):
        if (key := id(value)) in arrays:
            return arrays[key]
        arrays[key] = len(arrays)
        return value.dtype.char, value.shape, value.tobytes()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, AdapterWeights):
        return None  # each rank has read its own
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


class MessageDecoder:
    """Decodes messages, for one thread at a time."""

    def __init__(self) -> None:
        self._arrays: list[NDArray[Any]] = []  # those of the present message
        self._decoder = msgspec.msgpack.Decoder(Message, dec_hook=self._decode_value)

    def decode(self, data: bytes | bytearray) -> Message:
        """Decode a message. Raises `ProtocolError` unless every field has its declared type."""
        try:
            message: Message = self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, LookupError, RecursionError) as error:
            raise ProtocolError(f"its bytes are no rank message: {error}") from None
        finally:
            self._arrays.clear()
        return message

    def _decode_value(self, kind: type, value: Any) -> object:
        if kind is object:
            return None  # an adapter's weights
        if type(value) is int:
            return self._arrays[value]
        code, shape, data = value
        if type(data) is not bytes:
            raise TypeError("an array has no bytes")
        # A copy, since torch will not wrap memory that is read-only.
        array = np.frombuffer(bytearray(data), _DTYPES[code])
        self._arrays.append(array if shape == [len(array)] else array.reshape(shape))
        return self._arrays[-1]
