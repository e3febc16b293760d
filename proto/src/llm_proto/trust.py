"""How a gateway and a worker show each other that they have the same token."""

import hmac
import os
from typing import Literal

from llm_proto.wire import messages

TOKEN_VARIABLE = "THROUGHLINE_WORKER_TOKEN"
NONCE_BYTES = 32

Role = Literal["gateway", "worker"]


def find_token(given: str | None) -> str | None:
    return (given or os.environ.get(TOKEN_VARIABLE, "")).strip() or None


def prove(token: str, role: Role, nonces: tuple[bytes, bytes]) -> messages.Proof:
    text = b"%s %s %s" % (role.encode(), nonces[0].hex().encode(), nonces[1].hex().encode())
    return messages.Proof(digest=hmac.digest(os.fsencode(token), text, "sha256"))


def is_proved(
    proof: messages.Proof | None, token: str, role: Role, nonces: tuple[bytes, bytes]
) -> bool:
    digest = proof and proof.digest  # the codec leaves a field of the wrong type as it is
    return isinstance(digest, bytes) and hmac.compare_digest(
        digest, prove(token, role, nonces).digest
    )
