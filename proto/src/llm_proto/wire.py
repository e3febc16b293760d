"""Requests, steps and errors to and from their protobuf messages."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.generated.llm.worker import v1 as messages
from llm_proto.request import Request
from llm_proto.sampling import SamplingParams
from llm_proto.step import Logprobs, Step

__all__ = [
    "PROTOCOL_VERSION",
    "REQUEST_ID_BITS",
    "decode_abort",
    "decode_rejection",
    "decode_request",
    "decode_step",
    "encode_abort",
    "encode_rejection",
    "encode_request",
    "encode_step",
    "messages",
]

PROTOCOL_VERSION = 1
REQUEST_ID_BITS = 40

_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(messages.Sampling)]


def encode_request(request: Request) -> messages.Request:
    values = {name: getattr(request.params, name) for name in _SAMPLING_FIELDS}
    return messages.Request(
        id=request.id,
        prompt=_pack(request.prompt, "<i4"),
        sampling=messages.Sampling(**{k: v for k, v in values.items() if v is not None}),
        eos_token_ids=_pack(request.eos_token_ids, "<i4"),
        priority=request.priority,
        cache_salt=request.cache_salt or "",
    )


def decode_request(message: messages.Request) -> Request:
    """Raises `InvalidRequest` for what is out of range: the codec itself checks almost nothing."""
    if message.sampling is None or message.id >> REQUEST_ID_BITS:
        raise InvalidRequest("The request has no sampling parameters, or its id is too large.")
    if len(message.prompt) % 4 or len(message.eos_token_ids) % 4:
        raise InvalidRequest("prompt: a list of token ids is cut short.", "prompt")
    return Request(
        id=message.id,
        prompt=np.frombuffer(message.prompt, "<i4"),
        params=SamplingParams(**{k: getattr(message.sampling, k) for k in _SAMPLING_FIELDS}),
        eos_token_ids=tuple(np.frombuffer(message.eos_token_ids, "<i4").tolist()),
        priority=message.priority,
        cache_salt=message.cache_salt or None,
    )


def encode_abort(request_ids: list[int]) -> messages.Abort:
    return messages.Abort(request_ids=_pack(request_ids, "<u8"))


def decode_abort(message: messages.Abort) -> list[int]:
    return [int(request_id) for request_id in np.frombuffer(message.request_ids, "<u8")]


def encode_rejection(error: InvalidRequest | Unavailable) -> messages.Rejection:
    if isinstance(error, Unavailable):
        return messages.Rejection(message=str(error), overloaded=True)
    return messages.Rejection(message=str(error), field=error.field or "", code=error.code or "")


def decode_rejection(message: messages.Rejection) -> InvalidRequest | Unavailable:
    if message.overloaded:
        return Unavailable(message.message)
    return InvalidRequest(message.message, message.field or None, message.code or None)


def encode_step(step: Step) -> messages.Step:
    return messages.Step(
        request_ids=_pack(step.request_ids, "<u8"),
        token_ids=_pack(step.token_ids, "<i4"),
        finishes=_pack(step.finishes, "u1"),
        cached_tokens=_pack(step.cached_tokens, "<i4"),
        logprobs=step.logprobs and _encode_logprobs(step.logprobs),
        prompt_logprobs={key: _encode_logprobs(v) for key, v in step.prompt_logprobs.items()},
    )


def decode_step(message: messages.Step) -> Step:
    """Raises `ValueError` if the columns differ in length."""
    rows = len(message.finishes)
    logprobs = message.logprobs
    return Step(
        _unpack(message.request_ids, "<u8", rows),
        _unpack(message.token_ids, "<i4", rows),
        _unpack(message.finishes, "u1", rows),
        _unpack(message.cached_tokens, "<i4", rows),
        None if logprobs is None else _decode_logprobs(logprobs, rows),
        {key: _decode_logprobs(v, len(v.ranks) // 4) for key, v in message.prompt_logprobs.items()},
    )


def _encode_logprobs(logprobs: Logprobs) -> messages.Logprobs:
    return messages.Logprobs(
        chosen=_pack(logprobs.chosen, "<f4"),
        ranks=_pack(logprobs.ranks, "<i4"),
        width=logprobs.top.shape[1],
        top_ids=_pack(logprobs.top_ids, "<i4"),
        top=_pack(logprobs.top, "<f4"),
    )


def _decode_logprobs(message: messages.Logprobs, rows: int) -> Logprobs:
    return Logprobs(
        _unpack(message.chosen, "<f4", rows),
        _unpack(message.ranks, "<i4", rows),
        _unpack(message.top_ids, "<i4", rows, message.width),
        _unpack(message.top, "<f4", rows, message.width),
    )


def _pack(values: ArrayLike, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()


def _unpack(data: bytes, dtype: str, *shape: int) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(shape)
