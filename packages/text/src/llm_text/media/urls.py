"""Gets the bytes that a media item's URL stands for."""

import asyncio
import binascii
import ssl
from collections.abc import Sequence
from functools import cached_property

import httpx2

from llm_proto.errors import SetupError
from llm_text.media.source import MediaSource

FETCH_SECONDS = 10.0
MAX_REDIRECTS = 5
# What is counted must be what is kept, so the body may not be compressed.
_HEADERS = {"accept-encoding": "identity", "user-agent": "throughline"}
_USUAL_PORTS = {"http": 80, "https": 443}
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BLANKS = b" \t\r\n"


class UrlReader:
    """Decodes data URLs, and fetches others from the allowed domains.

    A domain is a host, or `host:port` to allow only that port.
    """

    def __init__(self, allowed_domains: Sequence[str]) -> None:
        self._allowed = set(map(_host_and_port, allowed_domains))

    def read(self, sources: Sequence[MediaSource]) -> list[MediaSource]:
        """Replace URLs with their bytes. It blocks, so call it where no event loop runs."""
        local = [without_data_url(source) for source in sources]
        if not any(isinstance(source.content, str) for source in local):
            return local
        return asyncio.run(self._fetch_all(local))

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx2.create_ssl_context()

    async def _fetch_all(self, sources: list[MediaSource]) -> list[MediaSource]:
        async with httpx2.AsyncClient(verify=self._tls, headers=_HEADERS, timeout=None) as client:
            fetches = [self._fetch(client, source) for source in sources]
            results = await asyncio.gather(*fetches, return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return [result for result in results if isinstance(result, MediaSource)]

    async def _fetch(self, client: httpx2.AsyncClient, source: MediaSource) -> MediaSource:
        if not isinstance(source.content, str):
            return source
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                data = await self._follow(client, httpx2.URL(source.content), source)
        except TimeoutError:
            cause = f"the {source.modality} did not arrive within {FETCH_SECONDS:g} s"
            raise source.refusal(cause) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError, OSError) as error:
            cause = str(error).rstrip(".")[:200] or type(error).__name__
            raise source.refusal(f"cannot fetch the {source.modality}: {cause}") from None
        return source._replace(content=data)

    async def _follow(
        self, client: httpx2.AsyncClient, url: httpx2.URL, source: MediaSource
    ) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            if url.scheme not in _USUAL_PORTS or (url.port or 0) not in range(2**16):
                raise source.refusal("expected a data, http or https URL")
            port = _USUAL_PORTS[url.scheme] if url.port is None else url.port
            if self._allowed.isdisjoint([(url.host, port), (url.host, None)]):
                raise source.refusal(
                    f"port {port} of the host {url.host[:200]!r} is not in "
                    f"--allowed-media-domains. Send the {source.modality} as a data URL"
                )
            async with client.stream("GET", url) as response:
                if response.next_request is None:
                    return await _body(response, source)
                url = response.next_request.url
        raise source.refusal(f"the URL has more than {MAX_REDIRECTS} redirects")


def _host_and_port(domain: str) -> tuple[str, int | None]:
    host, colon, port = domain.lower().rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):  # an IPv6 address has colons too
        return domain.lower().strip("[]"), None
    if not (port.isdecimal() and int(port) < 2**16):
        raise SetupError(f"--allowed-media-domains: {domain!r} is not a host or host:port.")
    return host.strip("[]"), int(port)


async def _body(response: httpx2.Response, source: MediaSource) -> bytes:
    if response.status_code != 200:
        raise source.refusal(f"the {source.modality}'s server answered with {response.status_code}")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        source.check_file_size(len(body))
    return bytes(body)


def without_data_url(source: MediaSource) -> MediaSource:
    if not isinstance(url := source.content, str) or url[:5].lower() != "data:":
        return source
    header, comma, payload = url.partition(",")
    example = "audio/wav" if source.modality == "audio" else "image/png"
    if not comma or not header.lower().endswith(";base64"):
        raise source.refusal(f"a data URL must begin as in data:{example};base64,")
    source.check_file_size(_least_bytes(payload))  # sooner than by decoding it
    try:
        # As encoders write it: in lines, in either alphabet, and with or without its padding.
        text = _unescaped(payload.encode("ascii")).translate(_URL_SAFE, _BLANKS).rstrip(b"=")
        data = binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except ValueError as error:
        raise source.refusal(f"the data URL is not valid base64 ({error})") from None
    return source._replace(content=data)


def _least_bytes(payload: str) -> int:
    """A lower bound on the decoded size. An escape has three characters, and may be a blank."""
    widths = dict.fromkeys(_BLANKS.decode(), 1) | {"%": 3}
    spare = sum(width * payload.count(char) for char, width in widths.items() if char in payload)
    return (len(payload) - spare) * 3 // 4 - 2


def _unescaped(text: bytes) -> bytes:
    """Decode `%2B` as quoted-printable's `=2B`, since urllib makes objects for each escape."""
    if b"%" not in text:
        return text
    text = text.translate(None, _BLANKS)
    plain = binascii.a2b_qp(text.replace(b"=", b"=3D").replace(b"%", b"="))
    if len(plain) != len(text) - 2 * text.count(b"%"):
        raise ValueError("a % is not followed by two hex digits")
    return plain
