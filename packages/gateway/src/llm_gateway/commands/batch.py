"""`gateway batch`: answers a file of requests in OpenAI's batch format."""

import json
import reprlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import anyio
import msgspec
from tqdm import tqdm

from llm_gateway.commands.lifecycle import SharedState, run_with_fleet
from llm_gateway.dialects.base import Json
from llm_gateway.dialects.json_text import json_pieces
from llm_gateway.dialects.registry import DIALECTS
from llm_gateway.http.bodies import decode_json
from llm_gateway.service.request_context import RequestContext
from llm_gateway.service.service import InferenceService
from llm_gateway.settings import BatchSettings
from llm_gateway.transport.errors import failure
from llm_proto.errors import InvalidRequest, SetupError, Unavailable
from llm_proto.observability.traces import Tracer

_RETRIES = 30  # a second apart, for a worker that is full or reconnecting


class _Line(NamedTuple):
    id: str  # from the model, its place and its text, so that a resumed run knows it again
    number: int
    data: bytes


class BatchRunner:
    """Answers the lines of a batch file, and writes each row as soon as it is done.

    Rows that the output already has are skipped.
    """

    def __init__(self, model: str, settings: BatchSettings) -> None:
        if not settings.input_file or not settings.output_file:
            raise SetupError("Give the files, as in: -i in.jsonl -o out.jsonl")
        self._settings = settings
        self._output = Path(settings.output_file).expanduser()
        try:
            self._lines = list(_read_lines(Path(settings.input_file).expanduser(), model))
            done = _resume(self._output, {line.id for line in self._lines})
        except (OSError, UnicodeError) as error:
            raise SetupError(f"Cannot use the files: {error}.") from None
        self._todo = [line for line in self._lines if line.id not in done]
        self._failed = sum(done.values())
        self._left = len(self._todo)

    def run(self, shared: SharedState, tracer: Tracer) -> None:
        if self._todo and (error := anyio.run(self._run, shared, tracer)):
            raise SetupError(f"{error} Run the same command to resume.")
        if self._left:
            raise SetupError(f"{self._left:,} requests are left. Run the same command to resume.")
        print(f"{len(self._lines):,} rows are in {self._output}; {self._failed:,} are errors.")

    async def _run(self, shared: SharedState, tracer: Tracer) -> SetupError | None:
        service, lines, errors = shared.service(tracer), iter(self._todo), []

        async def answer_lines(
            output: BinaryIO, bar: "tqdm[Any]", scope: anyio.CancelScope
        ) -> None:
            try:
                for line in lines:
                    row = await _answer(service, line)
                    output.writelines([*json_pieces(row), b"\n"])
                    output.flush()
                    self._left, self._failed = self._left - 1, self._failed + bool(row["error"])
                    bar.update()
            except (Unavailable, OSError) as error:
                errors.append(SetupError(str(error)))
                scope.cancel()

        async def main() -> None:
            total = len(self._lines)
            with (
                self._output.open("ab") as output,
                tqdm(total=total, initial=total - self._left, unit="request", disable=None) as bar,
            ):
                async with anyio.create_task_group() as tasks:
                    for _ in range(min(self._settings.max_concurrency, self._left)):
                        tasks.start_soon(answer_lines, output, bar, tasks.cancel_scope)
            if errors:
                raise errors[0]

        return await run_with_fleet(service, shared.local, main)


async def _answer(service: InferenceService, line: _Line) -> Json:
    row: Json = {"id": line.id, "custom_id": None, "response": None, "error": None}
    try:
        if len(line.data) > service.max_request_bytes:
            raise InvalidRequest(f"It is over the limit of {service.max_request_bytes:,} bytes.")
        request = decode_json(line.data)
        row["custom_id"] = request.get("custom_id")
        status, body = 200, await _generate(service, request, len(line.data))
    except Unavailable:
        raise  # not the line's fault, so it gets no row
    except Exception as error:
        status, body = failure(error)
        message = f"Line {line.number}: {body['error']['message']}"
        row["error"] = {"code": body["error"]["code"] or "invalid_request", "message": message}
    return row | {"response": {"status_code": status, "request_id": line.id, "body": body}}


async def _generate(service: InferenceService, request: Json, size: int) -> Json:
    url, body = request.get("url"), request.get("body")
    if not isinstance(request.get("custom_id"), str):
        raise InvalidRequest("custom_id: expected a string.", "custom_id")
    if str(method := request.get("method", "POST")).upper() != "POST":
        raise InvalidRequest(f"method: expected 'POST', got {reprlib.repr(method)}.", "method")
    if not isinstance(url, str) or url not in DIALECTS:
        raise InvalidRequest(f"url: expected one of {', '.join(DIALECTS)}.", "url")
    if not isinstance(body, dict):
        raise InvalidRequest("body: expected an object.", "body")
    whole = body | {"stream": False, "stream_options": None}
    context, retries = RequestContext(url, {"x-request-id": request["custom_id"]}), _RETRIES
    while True:
        try:
            async with service.generate(context, size, lambda: whole, DIALECTS[url]) as (
                api_request,
                generation,
            ):
                return await service.whole(api_request, generation)
        except Unavailable as error:
            # A queue that the file's other lines have filled is sure to have room again.
            retries -= not (error.reason == "queue_full" and service.active)
            if retries < 0:
                raise
        await anyio.sleep(1)


def _read_lines(path: Path, model: str) -> Iterator[_Line]:
    data = path.read_bytes()
    # UTF-8 stays as it is, so that a bad byte spoils only its own line.
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding).encode()
    lines = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in data.splitlines())
    if not (numbered := [(number, line) for number, line in enumerate(lines, 1) if line]):
        raise SetupError(f"{path} is empty.")
    if (first := numbered[0][1]) == b"{" or first.startswith(b"["):
        form, program = ("indented JSON", ".") if first == b"{" else ("a JSON array", "'.[]'")
        raise SetupError(
            f"{path} is {form}, but a batch has one request on each line. jq -c {program} "
            "converts it."
        )
    for index, (number, line) in enumerate(numbered):
        name = uuid.uuid5(uuid.NAMESPACE_OID, f"{model!r} {index} {line.decode('latin-1')}")
        yield _Line(f"batch_req_{name.hex}", number, line)


def _resume(path: Path, known: set[str]) -> dict[str, bool]:
    """The ids of the finished rows, each with whether it is an error.

    A half-written row is dropped, and so is the error of a line that has since been corrected.
    """
    path.touch()
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    done, kept = {}, []
    for line in lines:
        row: Json = {}
        with suppress(ValueError):
            row = msgspec.json.decode(line, type=Json)
        is_ours = b'{"id":"batch_req_'.startswith(line[:17])
        if line.endswith(b"\n") and str(row.get("id")) in known:
            done[row["id"]] = bool(row.get("error"))
            kept.append(line)
        elif not is_ours or (line.endswith(b"\n") and not row.get("error")):
            raise SetupError(
                f"{path} has rows that do not come from this input and model. Choose another."
            )
    if len(kept) < len(lines):
        (draft := path.with_name(f"{path.name}.part")).touch(mode=0o600)
        shutil.copymode(path, draft)  # before it holds any reply
        draft.write_bytes(b"".join(kept))
        draft.replace(path)
    return done
