"""Sends requests to a gateway and times them, each on a connection of its own."""

import itertools
import json
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from typing import Any, NamedTuple, TypeVar
from urllib.error import HTTPError, URLError

from llm_gateway.bench.outcome import Outcome
from llm_gateway.bench.stream import BadStream, StreamReader, error_message

T = TypeVar("T")
R = TypeVar("R")
Json = dict[str, Any]

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class RequestFailed(OSError):
    """The server could not be reached, refused a request, or broke off a stream."""


class Reply(NamedTuple):
    """A whole streamed reply."""

    text: str
    prompt_tokens: int
    output_tokens: int


def send(url: str, body: Json | bytes | None, headers: Mapping[str, str] = {}) -> HTTPResponse:
    """POSTs the body, or GETs if there is none."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(url, data, {"content-type": "application/json", **headers})
    try:
        response: HTTPResponse = _DIRECT.open(request)
    except HTTPError as error:
        raise RequestFailed(f"{url} answered {error.code}: {error_message(error.read())}") from None
    except URLError as error:
        raise RequestFailed(f"Cannot reach {url}: {error.reason}") from None
    return response


def seconds_for(url: str, body: Json) -> float:
    """The time until the whole reply has come."""
    start = time.perf_counter()
    with send(url, body) as response:
        response.read()
    return time.perf_counter() - start


def all_at_once(ask: Callable[[T], R], requests: Sequence[T]) -> tuple[list[R], float]:
    """Gives each request a thread. Returns the results, and the seconds until the last."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        results = list(pool.map(ask, requests))
    return results, time.perf_counter() - start


class Stream:
    """A streamed request, read as `gateway bench` reads one. Iterating sends it."""

    def __init__(self, url: str, body: Json) -> None:
        self._url = url
        self._body = body | {"stream": True, "stream_options": {"include_usage": True}}
        self._outcome = Outcome(kind="", due=0, sent=0)
        self._reader = StreamReader(self._outcome)

    def __iter__(self) -> Iterator[int]:
        """Yields the number of chunks so far, as each comes."""
        chunks, self._outcome.sent = self._outcome.chunks, time.perf_counter()
        try:
            with send(self._url, self._body) as lines:
                for line in lines:
                    before = len(chunks)
                    self._reader.feed(line, time.perf_counter())
                    if len(chunks) > before:
                        yield len(chunks)
            self._reader.finish(time.perf_counter())
        except BadStream as error:
            raise RequestFailed(f"A stream from {self._url} failed: {error}") from None

    def read(self) -> Reply:
        for _ in self:
            pass
        usage = self._reader.usage
        return Reply(self._outcome.text, usage.prompt_tokens or 0, usage.completion_tokens or 0)

    @property
    def ttft(self) -> float:
        """The seconds until the first chunk."""
        return self._outcome.chunks[0] - self._outcome.sent

    @property
    def gaps(self) -> list[float]:
        """The seconds between each chunk and the next."""
        return [later - earlier for earlier, later in itertools.pairwise(self._outcome.chunks)]
