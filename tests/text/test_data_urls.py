"""A data URL gives the same bytes, however its encoder wrote it."""

import base64
import random
import tracemalloc
from urllib.parse import quote

import pytest

from llm_proto import InvalidRequest
from llm_text import ImageSource
from llm_text.media import urls

WRITERS = {
    "plain": lambda data: base64.b64encode(data).decode(),
    "unpadded": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "in lines": lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "escaped": lambda data: quote(base64.encodebytes(data), safe=""),
    "escaped but for the padding": lambda data: quote(base64.encodebytes(data), safe="=\n"),
    "all escaped": lambda data: "".join(f"%{char:02x}" for char in base64.b64encode(data)),
}


def read(payload):
    source = ImageSource(f"data:image/png;base64,{payload}", "messages[0].content[0]")
    return urls.UrlReader([]).read([source])[0].content


@pytest.mark.parametrize("size", [3000, 3001, 3002])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_at_the_limit_is_read(monkeypatch, writer, size):
    monkeypatch.setattr("llm_text.media.source.MAX_FILE_BYTES", size)
    data = random.Random(size).randbytes(size)
    assert read(WRITERS[writer](data)) == data


@pytest.mark.parametrize("writer", ["plain", "in lines", "escaped"])
def test_a_file_over_the_limit_is_refused_before_it_is_decoded(monkeypatch, writer):
    monkeypatch.setattr("llm_text.media.source.MAX_FILE_BYTES", 3000)
    with pytest.raises(InvalidRequest, match="over the limit"):
        read("?" + WRITERS[writer](random.Random(0).randbytes(3300)))  # decoding would fail


@pytest.mark.parametrize("payload", ["AAAA%", "AAAA%4", "AAAA%\n", "AA%%41", "AA%zzAA", "AAAé"])
def test_a_broken_escape_or_a_foreign_character_is_refused(payload):
    with pytest.raises(InvalidRequest, match="not valid base64"):
        read(payload)


def test_escapes_take_little_more_memory_than_their_text():
    payload = "%41" * 10**5
    tracemalloc.start()
    try:
        assert read(payload) == bytes(75_000)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(payload)
    finally:
        tracemalloc.stop()
