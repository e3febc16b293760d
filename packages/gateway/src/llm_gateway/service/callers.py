"""Who makes a request: the name, tenants and limits of its API key."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class KeyLimits:
    """What one API key may use of a gateway. None is no limit."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrency: int | None = None


class Caller(NamedTuple):
    """The holder of an API key, without the secret."""

    name: str = ""  # in the log and the metrics
    tenant: str = ""  # owns what is stored for it; the same on every gateway that has the key
    cache_tenant: str = ""  # the same, or empty if the keys share one prefix cache
    limits: KeyLimits = KeyLimits()


NO_KEY = Caller()  # every caller of a gateway that has no keys
