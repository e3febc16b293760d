"""Which ports of a host images may be fetched from. No request leaves the process."""

import functools

import httpx2
import pytest

from llm_proto import InvalidRequest, SetupError
from llm_text import ImageSource
from llm_text.media.urls import UrlReader


@pytest.mark.parametrize(
    ("entry", "allowed", "refused"),
    [
        ("Localhost", ["http://localhost", "http://localhost:81"], ["http://127.0.0.1"]),
        ("localhost:443", ["https://localhost"], ["http://localhost"]),
        ("localhost:81", ["http://localhost:81"], ["http://localhost", "http://localhost:82"]),
        ("::1", ["http://[::1]", "http://[::1]:81"], ["http://localhost"]),
        ("[::1]:81", ["http://[::1]:81"], ["http://[::1]"]),
    ],
)
def test_only_the_listed_ports_are_asked(monkeypatch, entry, allowed, refused):
    asked = []

    def answer(request):
        asked.append(str(request.url))
        return httpx2.Response(200, stream=httpx2.ByteStream(b"image"))

    client = functools.partial(httpx2.AsyncClient, transport=httpx2.MockTransport(answer))
    monkeypatch.setattr(httpx2, "AsyncClient", client)
    reader = UrlReader([entry])
    for url in allowed:
        assert reader.read([ImageSource(url, "image")])[0].content == b"image"
    for url in refused:
        with pytest.raises(InvalidRequest, match="not in --allowed-media-domains"):
            reader.read([ImageSource(url, "image")])
    assert asked == allowed


def test_a_url_is_not_a_host():
    with pytest.raises(SetupError, match="host:port"):
        UrlReader(["http://localhost"])
