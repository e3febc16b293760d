"""Reads a multipart form with an upload, which goes to a temporary file."""

import errno
import shutil
import tempfile
import typing
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from typing import Any

import anyio
import msgspec
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from llm_gateway.dialects.base import Json
from llm_gateway.http import bodies
from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.validation.fields import field_types
from llm_text.speech.params import too_large

_MOST_FIELDS = 64
_FIELD_BYTES = 2**18
_BESIDE_THE_FILE = 2**20  # bytes
_SLOWEST = 2**14  # bytes a second, once the time for any body is over
_LEFT_FREE = 2**30  # bytes of the disk, or a tenth of a smaller one


async def read_form(request: Request, limit: int) -> FormData:
    """Read a form whose file has up to `limit` bytes."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("The body must be multipart/form-data, with a recording as its file.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit + _BESIDE_THE_FILE:
        raise too_large(limit)

    async def pieces() -> AsyncGenerator[bytes, None]:
        size = 0
        async for piece in request.stream():
            if (size := size + len(piece)) > limit + _BESIDE_THE_FILE:
                raise too_large(limit)
            if size // parser.spool_max_size > (size - len(piece)) // parser.spool_max_size:
                _check_disk()
            # A stall ends it as soon as it would end any other body.
            soon = anyio.current_time() + bodies.BODY_SECONDS
            scope.deadline = min(scope.deadline + len(piece) / _SLOWEST, soon)
            yield piece

    parser = MultiPartParser(
        request.headers, pieces(), max_files=1, max_fields=_MOST_FIELDS, max_part_size=_FIELD_BYTES
    )
    with anyio.move_on_after(bodies.BODY_SECONDS) as scope:
        try:
            return await parser.parse()
        except MultiPartException as error:
            raise InvalidRequest(f"The body is not a valid form: {error.message}") from None
        except OSError as error:
            cause = f"The upload cannot be stored: {error.strerror}."
            raise Unavailable(cause, "queue_full") from None
    raise HTTPException(408, f"The upload stalled, or came at under {_SLOWEST:,} bytes a second.")


def _check_disk() -> None:
    """Many uploads at once, each within its limit, must not fill a disk that others need."""
    disk = shutil.disk_usage(tempfile.gettempdir())
    if disk.free < min(_LEFT_FREE, disk.total // 10):
        raise OSError(errno.ENOSPC, "the disk of TMPDIR is nearly full")


async def close_form(form: FormData) -> None:
    """Delete a form's file, even in a task that is cancelled."""
    with anyio.CancelScope(shield=True):
        await form.close()


def form_json(form: FormData, owners: Iterable[type]) -> Json:
    """A form's values, of the types that these dataclasses give them. An empty one is left out."""
    kinds = {name: kind for owner in owners for name, kind in field_types(owner).items()}
    body: Json = {}
    for key, value in form.multi_items():
        name, bracket, _ = key.partition("[")
        if isinstance(value, UploadFile):
            body[name] = value.file
        elif value and (bracket or typing.get_origin(kinds.get(name)) is list):
            earlier = body.get(name)
            body[name] = [*(earlier if isinstance(earlier, list) else ()), value]
        elif value:
            body[name] = _typed(value, name, kinds)
    return body


def _typed(text: str, name: str, kinds: Mapping[str, Any]) -> object:
    with suppress(msgspec.ValidationError):  # the dialect says what is wrong with it
        return msgspec.convert(text, kinds.get(name, str), strict=False)
    return text
