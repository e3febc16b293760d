"""Block hashes: the same in every process, so that any of them can name a cached prefix."""

import hashlib

from llm_proto.request import Tokens


def root_hash(fingerprint: bytes, **extras: str | None) -> bytes:
    """The parent of a sequence's first block. Extras are tagged, so none can pose as another."""
    digest = hashlib.sha256(b"root" + _framed(fingerprint))
    for tag, value in sorted(extras.items()):
        if value is not None:
            digest.update(_framed(tag.encode()) + _framed(value.encode(errors="surrogatepass")))
    return digest.digest()


def block_hash(parent: bytes, tokens: Tokens) -> bytes:
    return hashlib.sha256(b"next" + parent + tokens.astype("<i4", copy=False).tobytes()).digest()


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data
