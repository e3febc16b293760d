"""Uploads, and the disk that they go to."""

import asyncio
import shutil
from types import SimpleNamespace

import httpx2
import pytest
from starlette.requests import Request

from llm_gateway.http.forms import close_form, read_form
from llm_proto.errors import Unavailable

MIB, GIB = 2**20, 2**30


async def upload(size):
    """The size of the file that is stored."""
    sent = httpx2.Request("POST", "http://127.0.0.1", files={"file": bytes(size)})
    body = sent.read()
    pieces = [body[start : start + 2**16] for start in range(0, len(body), 2**16)]

    async def receive():
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    headers = [(b"content-type", sent.headers["content-type"].encode())]
    form = await read_form(Request({"type": "http", "headers": headers}, receive), GIB)
    await close_form(form)
    return form["file"].size


def test_uploads_leave_some_of_the_disk_free(monkeypatch):
    disk = SimpleNamespace(total=100 * GIB, free=GIB - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert asyncio.run(upload(MIB // 2)) == MIB // 2  # it stays in memory
    with pytest.raises(Unavailable, match="TMPDIR is nearly full"):
        asyncio.run(upload(2 * MIB))
    disk.total = 2 * GIB
    assert asyncio.run(upload(2 * MIB)) == 2 * MIB
