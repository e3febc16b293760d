"""Who may call: API keys, and the certificates of TLS."""

import hashlib
import hmac
import os
import ssl
from collections.abc import Iterable

from llm_gateway.settings import GatewaySettings
from llm_proto.errors import SetupError

KEY_VARIABLES = ("THROUGHLINE_API_KEY", "VLLM_API_KEY")
WRONG_KEY = "The API key is missing or wrong."


class Keys:
    """With no key set, everyone is let in."""

    refusal = WRONG_KEY

    def __init__(self, settings: GatewaySettings) -> None:
        keys = settings.api_key or tuple(filter(None, map(os.environ.get, KEY_VARIABLES)))
        self._digests = [_digest(key) for key in keys]

    def admit(self, headers: Iterable[tuple[str, str | bytes]]) -> bool:
        """It compares digests, and all of them, so that its time tells nothing of a key."""
        offered = []
        for name, value in headers:
            scheme, _, credentials = str(value).partition(" ")
            if name == "authorization" and scheme.lower() == "bearer":
                offered.append(_digest(credentials.strip()))
            elif name == "x-api-key":
                offered.append(_digest(str(value)))
        matches = [
            hmac.compare_digest(ours, theirs) for ours in self._digests for theirs in offered
        ]
        return not self._digests or any(matches)


class AdminKey(Keys):
    """With none set, nobody is: whoever can add a worker can read the prompts that go to it."""

    def __init__(self, settings: GatewaySettings) -> None:
        key = settings.admin_key or os.environ.get("THROUGHLINE_ADMIN_KEY")
        self._digests = [_digest(key)] if key else []
        self.refusal = "The admin key is missing or wrong."
        if not key:
            self.refusal = "The admin routes are off. Start the gateway with --admin-key."

    def admit(self, headers: Iterable[tuple[str, str | bytes]]) -> bool:
        return bool(self._digests) and super().admit(headers)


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


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
