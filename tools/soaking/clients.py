"""The clients of a soak. Each has a bare socket, to leave or stall just when it means to."""

import asyncio
import json
import random
import socket
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

import h11

from soaking.checks import SoakRecord

# Each kind's share of the arrivals.
STAYING = {"streamed": 85, "whole": 15}
TROUBLE = {
    "left in mid-upload": 2,
    "left before the reply": 4,
    "left the queue": 4,
    "left in mid-stream": 4,
    "left a whole reply": 4,
    "stopped reading": 1,
}
_WORDS = ("tides", "bread", "chess", "the moon", "bees", "trains", "café culture", "東京")
# With 20 alternatives for each, this is far more than the sockets between us hold.
_STALLED_TOKENS = 256


class WrongEnding(Exception):
    """A reply that did not end as its request asked."""


class SoakClients:
    """Sends requests of each kind in `STAYING` and `TROUBLE`, and records how they end."""

    def __init__(
        self, url: str, output_tokens: int, rng: random.Random, record: SoakRecord
    ) -> None:
        self.open_streams = 0  # accepted, and not yet at their end
        self._address = (parts := urlsplit(url)).hostname, parts.port
        self._output_tokens, self._rng, self._record = output_tokens, rng, record
        self._timeouts: set[asyncio.Timeout] = set()
        self._deadline: float | None = None
        record.ended.update(dict.fromkeys(STAYING | TROUBLE, 0))

    def give_up_in(self, seconds: float) -> None:
        self._deadline = asyncio.get_running_loop().time() + seconds
        for timeout in self._timeouts:
            timeout.reschedule(self._deadline)

    async def request(self, kind: str) -> None:
        """Sends one request, and notes what became of it."""
        self._timeouts.add(timeout := asyncio.timeout_at(self._deadline))
        try:
            async with timeout:
                with socket.socket() as own:
                    own.setblocking(False)
                    if kind == "stopped reading":
                        own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                    was_accepted = await self._ask(kind, _RawRequest(own))
            self._record.ended[kind] += was_accepted
        except (WrongEnding, OSError, h11.ProtocolError, ValueError, LookupError) as error:
            cause = "it never ended" if timeout.expired() else repr(error)[:200]
            self._record.faults[f"{kind}: {cause}"] += 1
        finally:
            self._timeouts.remove(timeout)

    async def _ask(self, kind: str, raw: "_RawRequest") -> bool:
        """Behaves as a client of this kind. Returns False if the request was refused."""
        body, began = self._body(kind), time.monotonic()
        await raw.send(self._address, body, is_cut=kind == "left in mid-upload")
        if kind in ("left in mid-upload", "left before the reply"):
            return True
        patience = self._rng.uniform(0.01, 3)
        try:
            async with asyncio.timeout(patience if kind == "left a whole reply" else None):
                head = await raw.head()
        except TimeoutError:
            return True
        if head.status_code in (429, 503):
            self._record.refusals.append(time.monotonic() - began)
            self._record.bare_refusals += not dict(head.headers).get(b"retry-after", b"").isdigit()
            return False
        if head.status_code != 200:
            raise WrongEnding(f"status {head.status_code}")
        if not body["stream"]:
            reply = json.loads(b"".join([piece async for piece in raw.pieces()]))
            _check_ending(reply["choices"][0], reply["usage"], body)
            return True
        self.open_streams += 1
        try:
            await _follow(kind, raw, body, patience)
        finally:
            self.open_streams -= 1
        return True

    def _body(self, kind: str) -> dict[str, Any]:
        rng, mean = self._rng, self._output_tokens
        text = f"{rng.randrange(1000)}: tell me about {rng.choice(_WORDS)}."
        body = {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": rng.randint(mean - mean // 2, mean + mean // 2),
            "ignore_eos": True,
            "stream": "whole" not in kind,
        }
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        if kind == "stopped reading":
            body |= {"max_tokens": _STALLED_TOKENS, "logprobs": True, "top_logprobs": 20}
        return body


async def _follow(kind: str, raw: "_RawRequest", body: dict[str, Any], patience: float) -> None:
    if kind == "left the queue":
        await asyncio.sleep(patience)
    elif kind == "stopped reading":
        await raw.until_reset()
    else:
        text = b""
        async with aclosing(raw.pieces()) as pieces:
            async for piece in pieces:
                text += piece
                if kind == "left in mid-stream" and text.count(b"\n\n") > 1:
                    return
        *_, last, usage, done, _ = (line.removeprefix(b"data: ") for line in text.split(b"\n\n"))
        if done != b"[DONE]":
            raise WrongEnding(done)
        _check_ending(json.loads(last)["choices"][0], json.loads(usage)["usage"], body)


def _check_ending(choice: dict[str, Any], usage: dict[str, int], body: dict[str, Any]) -> None:
    if (choice["finish_reason"], usage["completion_tokens"]) != ("length", body["max_tokens"]):
        raise WrongEnding(f"it ended short, with {choice['finish_reason']}")


class _RawRequest:
    """One request on one socket, which is read only on demand."""

    def __init__(self, own: socket.socket) -> None:
        self._socket = own
        self._http = h11.Connection(h11.CLIENT)
        self._loop = asyncio.get_running_loop()

    async def send(self, address: tuple[Any, ...], body: dict[str, Any], is_cut: bool) -> None:
        data = json.dumps(body).encode()
        headers = [("host", "localhost"), ("content-length", str(len(data)))]
        request = h11.Request(method="POST", target="/v1/chat/completions", headers=headers)
        sent = b"".join(self._http.send(e) or b"" for e in (request, h11.Data(data=data)))
        await self._loop.sock_connect(self._socket, address)
        await self._loop.sock_sendall(self._socket, sent[:-10] if is_cut else sent)

    async def head(self) -> h11.Response:
        if not isinstance(event := await self._next_event(), h11.Response):
            raise WrongEnding("there was no reply")
        return event

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        """Yields the body as it comes, and raises if it is cut."""
        while isinstance(event := await self._next_event(), h11.Data):
            yield event.data

    async def until_reset(self) -> None:
        while not self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):  # noqa: ASYNC110
            await asyncio.sleep(1)

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._loop.sock_recv(self._socket, 2**16))
        return event
