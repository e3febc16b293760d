"""What the response store needs of a database."""

from collections.abc import Sequence
from typing import Protocol


class RecordTooLarge(Exception):
    """Raised when one record alone would not fit in the store."""


class Backend(Protocol):
    """Keeps records, each a list of byte strings under an owner and a key.

    A record expires or is evicted whole, and any use of it postpones both. Each call is atomic. It
    may block, may come from any thread, and raises `OSError` if the database fails. Those that
    return a bool say whether they found what they change.
    """

    def create(self, owner: str, key: str, parts: Sequence[bytes]) -> None: ...

    def read(self, owner: str, keys: Sequence[str], start: int, stop: int) -> list[list[bytes]]:
        """Each record's parts from `start` to `stop`, both included, where -1 is the last.

        A record that is not there has none.
        """

    def append(self, owner: str, key: str, parts: Sequence[bytes]) -> bool: ...

    def replace_first(self, owner: str, key: str, part: bytes) -> bool: ...

    def remove(self, owner: str, key: str, part: bytes) -> bool: ...

    def delete(self, owner: str, key: str) -> bool: ...
