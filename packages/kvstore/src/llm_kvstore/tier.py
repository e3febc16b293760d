"""The interface of the tiers that lie behind memory."""

from collections.abc import Sequence
from typing import Protocol

from llm_kvstore.memory import StoredBlock


class Tier(Protocol):
    """Slower storage for blocks, which any thread may call.

    It raises `OSError` for a failure, and checks no digests.
    """

    name: str

    def has(self, keys: Sequence[bytes]) -> list[bool]: ...

    def touch(self, keys: Sequence[bytes]) -> None:
        """Count these as used, in this order. It never fails."""

    def read(self, block: StoredBlock) -> bool:
        """Fills in its data and digest. False if there is no such block."""

    def write(self, block: StoredBlock) -> None: ...

    def drop(self, key: bytes) -> None: ...
