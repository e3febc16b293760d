"""Whom the fleet's processes trust: those with the same token, or with none their own user."""

import hmac
import ipaddress
import os
import socket
from typing import Literal

from llm_proto.errors import SetupError
from llm_proto.transport import peers
from llm_proto.transport.addresses import Address

TOKEN_VARIABLE = "THROUGHLINE_WORKER_TOKEN"
STORE_TOKEN_VARIABLE = "THROUGHLINE_KVSTORE_TOKEN"  # if set, a worker uses it for its store
NONCE_BYTES = 32

Party = Literal["gateway", "worker", "client", "store", "driver", "rank"]


class Untrusted(ConnectionError):
    """A server on a loopback port is not known to be this user's."""


def find_token(given: str | None) -> str | None:
    """Return the flag's token or else the environment's.

    An empty one is refused: it is most likely a secret that failed to arrive.
    """
    token = os.environ.get(TOKEN_VARIABLE) if given is None else given
    if token is not None and not token.strip():
        source = TOKEN_VARIABLE if given is None else "--worker-token"
        raise SetupError(f"{source} is empty. Give it a long random secret, or leave it unset.")
    return token and token.strip()


def prove(token: str, party: Party, nonces: tuple[bytes, bytes]) -> bytes:
    text = b"%s %s %s" % (party.encode(), nonces[0].hex().encode(), nonces[1].hex().encode())
    return hmac.digest(os.fsencode(token), text, "sha256")


def is_proved(proof: object, token: str, party: Party, nonces: tuple[bytes, bytes]) -> bool:
    """Check a peer's proof of the token. `proof` is whatever it has sent, if anything."""
    return isinstance(proof, bytes) and hmac.compare_digest(proof, prove(token, party, nonces))


def listen(address: str, is_guarded: bool) -> socket.socket:
    """Open a service's port. Unless it `is_guarded`, the caller must serve only its own user."""
    listener = Address.parse(address).listen()
    if not is_guarded and not ipaddress.ip_address(Address.of(listener).host).is_loopback:
        raise SetupError(
            f"Anyone who reaches {Address.of(listener)} could use this. Give the fleet's processes "
            f"a secret in {TOKEN_VARIABLE}, or use --allow-unauthenticated."
        )
    if not is_guarded:
        require_known_users()
    return listener


def require_known_users() -> None:
    if not peers.are_users_known():
        raise SetupError(
            "This system does not tell which user a connection comes from, so any could use this. "
            f"Give the fleet's processes a secret in {TOKEN_VARIABLE}, or use "
            "--allow-unauthenticated."
        )


def check_server(peer: peers.SocketEnd, own: peers.SocketEnd) -> None:
    """Raise unless a server on loopback is this user's or root's. A client with no token calls it.

    Any user can take a loopback port, and wait there for prompts. Root is trusted, since it can
    read them anyway, and it holds a container's published ports.
    """
    if not peer.host.is_loopback or (user := peers.user_at(peer, own)) in (0, os.geteuid()):
        return
    if user is not None:
        cause = f"it belongs to another user (uid {user})"
    elif peers.are_users_known():
        raise ConnectionResetError("it closed the connection, or no process here has its port")
    else:
        cause = "this system does not tell which user it belongs to"
    raise Untrusted(f"{cause}, so give both ends a secret in {TOKEN_VARIABLE}")
