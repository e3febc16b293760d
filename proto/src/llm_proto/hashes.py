"""Block hashes: the same in every process, so that any of them can name a cached prefix."""

import hashlib

import numpy as np

from llm_proto.request import Tokens


def root_hash(fingerprint: bytes, **extras: str | None) -> bytes:
    """The parent of a sequence's first block. Extras are tagged, so none can pose as another."""
    digest = hashlib.sha256(b"root" + _framed(fingerprint))
    for tag, value in sorted(extras.items()):
        if value is not None:
            digest.update(_framed(tag.encode()) + _framed(value.encode(errors="surrogatepass")))
    return digest.digest()


def block_hash(parent: bytes, tokens: Tokens) -> bytes:
    return hashlib.sha256(parent + tokens.astype("<i4", copy=False).tobytes()).digest()


def block_hashes(parent: bytes, tokens: Tokens, block_size: int) -> list[bytes]:
    """Of each full block, as `block_hash` chains them."""
    whole = tokens[: len(tokens) // block_size * block_size]
    blocks = np.ascontiguousarray(whole, "<i4").view(f"V{4 * block_size}").tolist()
    sha256 = hashlib.sha256
    return [parent := sha256(parent + block).digest() for block in blocks]


def split_hashes(data: bytes) -> list[bytes]:
    """Raises `ValueError` if there is part of one."""
    return list(np.frombuffer(data, "V32").tolist())


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data
