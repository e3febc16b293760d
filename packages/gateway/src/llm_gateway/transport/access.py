"""Authentication: API keys, the admin key and TLS certificates."""

import hashlib
import hmac
import os
import ssl
from collections.abc import Iterable, Sequence

from llm_gateway.settings import GatewaySettings
from llm_proto.errors import SetupError

KEY_VARIABLES = ("THROUGHLINE_API_KEY", "VLLM_API_KEY")
WRONG_KEY = "The API key is missing or wrong."

Headers = Iterable[tuple[str, str | bytes]]


class ApiKeys:
    """The API keys, each a tenant with a prefix cache of its own. With none, everyone is let in."""

    refusal = WRONG_KEY

    def __init__(self, settings: GatewaySettings) -> None:
        self._digests = [*{_digest(key) for key in settings.api_key or _keys_in_environment()}]
        self._are_joined = settings.share_prefix_cache

    def __len__(self) -> int:
        return len(self._digests)

    def admit(self, headers: Headers) -> bool:
        return not self._digests or _find(self._digests, headers) is not None

    def tenant(self, headers: Headers) -> str:
        """The tenant of an admitted caller. Every gateway that has the key gives the same name."""
        digest = None if self._are_joined else _find(self._digests, headers)
        return hashlib.sha256(b"tenant" + digest).hexdigest()[:32] if digest else ""

    @property
    def share_a_cache(self) -> bool:
        return self._are_joined and len(self) > 1


class AdminKey:
    """The key of the admin routes.

    With none set, nobody is let in: whoever can add a worker can read the prompts sent to it.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        key = (settings.admin_key or os.environ.get("THROUGHLINE_ADMIN_KEY", "")).strip()
        self._digests = [_digest(key)] if key else []
        self.refusal = "The admin key is missing or wrong."
        if not key:
            self.refusal = "The admin routes are off. Start the gateway with --admin-key."

    def admit(self, headers: Headers) -> bool:
        return _find(self._digests, headers) is not None


def own_key() -> str:
    """The key that a command sends when it calls a gateway, or an empty string."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in KEY_VARIABLES)), "")


def tls_context(settings: GatewaySettings, protocols: list[str]) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        if settings.ssl_keyfile or settings.ssl_ca_certs or settings.ssl_cert_reqs:
            raise SetupError("The other --ssl flags need --ssl-certfile.")
        return None
    if settings.ssl_cert_reqs and not settings.ssl_ca_certs:
        raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs.")
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=settings.ssl_ca_certs)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise SetupError(f"Cannot load the files of the --ssl flags: {error}.") from None
    context.verify_mode = ssl.VerifyMode(settings.ssl_cert_reqs)
    context.set_alpn_protocols(protocols)
    return context


def _keys_in_environment() -> list[str]:
    given = [name for name in KEY_VARIABLES if name in os.environ]
    keys = [os.environ[name] for name in given if os.environ[name].strip()]
    if given and not keys:  # as when a secret has failed to load
        raise SetupError(f"{given[0]} is empty. Give it a key, or unset it to let everyone in.")
    return keys


def _find(digests: Sequence[bytes], headers: Headers) -> bytes | None:
    """The first offered key that is ours. All are compared, so that the time tells nothing."""
    offered = []
    for name, value in headers:
        scheme, _, credentials = str(value).partition(" ")
        if name == "authorization" and scheme.lower() == "bearer":
            offered.append(_digest(credentials))
        elif name == "x-api-key":
            offered.append(_digest(str(value)))
    found = [ours for theirs in offered for ours in digests if hmac.compare_digest(ours, theirs)]
    return found[0] if found else None


def _digest(key: str) -> bytes:
    """Hash a key without outer spaces, which a header cannot carry and a secret's file may have."""
    return hashlib.sha256(key.strip().encode(errors="replace")).digest()
