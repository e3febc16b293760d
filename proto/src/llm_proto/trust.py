"""How the fleet's processes show each other that they have the same token."""

import hmac
import ipaddress
import os
import socket
from typing import Literal

from llm_proto.addresses import Address
from llm_proto.errors import SetupError

TOKEN_VARIABLE = "THROUGHLINE_WORKER_TOKEN"
STORE_TOKEN_VARIABLE = "THROUGHLINE_KVSTORE_TOKEN"  # if set, a worker uses it for its store
NONCE_BYTES = 32

Party = Literal["gateway", "worker", "client", "store", "leader", "follower"]


def find_token(given: str | None) -> str | None:
    return (given or os.environ.get(TOKEN_VARIABLE, "")).strip() or None


def prove(token: str, party: Party, nonces: tuple[bytes, bytes]) -> bytes:
    text = b"%s %s %s" % (party.encode(), nonces[0].hex().encode(), nonces[1].hex().encode())
    return hmac.digest(os.fsencode(token), text, "sha256")


def is_proved(proof: object, token: str, party: Party, nonces: tuple[bytes, bytes]) -> bool:
    """`proof` is whatever the peer has sent, if anything."""
    return isinstance(proof, bytes) and hmac.compare_digest(proof, prove(token, party, nonces))


def listen(address: str, is_guarded: bool) -> socket.socket:
    listener = Address.parse(address).listen()
    if not is_guarded and not ipaddress.ip_address(Address.of(listener).host).is_loopback:
        raise SetupError(
            f"Anyone who reaches {Address.of(listener)} could use this. Give the fleet's processes "
            f"a secret in {TOKEN_VARIABLE}, or use --allow-unauthenticated."
        )
    return listener
