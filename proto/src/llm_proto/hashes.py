"""Block hashes: the same in every process, so that any of them can name a cached prefix."""

import hashlib
from collections.abc import Sequence

import numpy as np

from llm_proto.media import Media
from llm_proto.request import Request, Tokens
from llm_proto.transport.codec import ProtocolError

HASH_BYTES = 32


def root_hash(fingerprint: bytes, **extras: str | None) -> bytes:
    """Hash the parent of a first block. Extras are tagged, so that none can pose as another."""
    digest = hashlib.sha256(b"root" + _framed(fingerprint))
    for tag, value in sorted(extras.items()):
        if value is not None:
            digest.update(_framed(tag.encode()) + _framed(value.encode(errors="surrogatepass")))
    return digest.digest()


def request_root(fingerprint: bytes, request: Request) -> bytes:
    adapter = request.adapter.digest if request.adapter else None
    return root_hash(
        fingerprint,
        cache_salt=request.cache_salt,
        adapter=adapter,
        tenant=request.tenant or None,
        encoder_input=request.encoder_input.digest.hex() if request.encoder_input else None,
    )


def block_hashes(
    parent: bytes, tokens: Tokens, block_size: int, media: Sequence[Media] = (), start: int = 0
) -> list[bytes]:
    """Hash each full block, with its parent's hash and the media that begin in it.

    `tokens` begin at the position `start`.
    """
    whole = tokens[: len(tokens) // block_size * block_size]
    blocks = np.ascontiguousarray(whole, "<i4").view(f"V{4 * block_size}").tolist()
    for item in media:
        if 0 <= (place := item.position - start) < len(whole):
            label = f"{item.modality} {item.position} ".encode()
            blocks[place // block_size] += _framed(label + item.digest)
    sha256 = hashlib.sha256
    return [parent := sha256(parent + block).digest() for block in blocks]


def state_hashes(block: bytes, count: int) -> list[bytes]:
    """Name the first pieces of the recurrent state that follows the block with this hash."""
    return [hashlib.sha256(b"state %d " % piece + block).digest() for piece in range(count)]


def split_hashes(data: bytes, width: int = HASH_BYTES) -> list[bytes]:
    """Split bytes into hashes. Raises `ProtocolError` if there is part of one."""
    if len(data) % width:
        raise ProtocolError(f"a list of {len(data):,} bytes is not of {width}-byte hashes")
    return list(np.frombuffer(data, f"V{width}").tolist())


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data
