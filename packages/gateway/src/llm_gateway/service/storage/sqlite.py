"""Records in SQLite, whose database is in memory or in a file."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from llm_gateway.service.storage.backend import RecordTooLarge
from llm_gateway.service.storage.records import FORMAT_VERSION

_APPLICATION_ID = int.from_bytes(b"TLrs")
_BUSY_SECONDS = 5.0  # to wait for another process
# Parts have a table of their own, so that marking a record as used does not rewrite them.
_SCHEMA = (
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY, owner TEXT NOT NULL, key TEXT NOT NULL, used REAL NOT NULL,
        size INTEGER NOT NULL DEFAULT 0, UNIQUE (owner, key))""",
    """CREATE TABLE parts (
        id INTEGER PRIMARY KEY, record INTEGER NOT NULL REFERENCES records ON DELETE CASCADE,
        data BLOB NOT NULL)""",
    "CREATE TABLE owners (owner TEXT PRIMARY KEY, size INTEGER NOT NULL)",
    "CREATE INDEX by_use ON records (used)",
    "CREATE INDEX by_owner_and_use ON records (owner, used)",
    "CREATE INDEX by_record ON parts (record)",
    """CREATE TRIGGER resized AFTER UPDATE OF size ON records BEGIN
        INSERT INTO owners VALUES (new.owner, new.size - old.size)
        ON CONFLICT (owner) DO UPDATE SET size = size + excluded.size; END""",
    """CREATE TRIGGER deleted AFTER DELETE ON records BEGIN
        UPDATE owners SET size = size - old.size WHERE owner = old.owner; END""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class SqliteBackend:
    """A `Backend` of at most `most_bytes`, in memory if it has no path. Open it after forking.

    When it is full, the owner that holds the most loses its least recently used record. So one
    busy key cannot empty the store for the others.
    """

    def __init__(self, path: Path | None, most_bytes: int, ttl: float) -> None:
        self._most_bytes, self._ttl = most_bytes, ttl
        self._lock = threading.Lock()
        if path is not None:
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        with _as_os_error():
            self._db = sqlite3.connect(
                path or ":memory:", _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(path)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def create(self, owner: str, key: str, parts: Sequence[bytes]) -> None:
        with self._transaction():
            insert = "INSERT INTO records (owner, key, used) VALUES (?, ?, ?)"
            record = self._db.execute(insert, (owner, key, time.time())).lastrowid
            assert record is not None
            self._add(record, parts)

    def read(self, owner: str, keys: Sequence[str], start: int, stop: int) -> list[list[bytes]]:
        select = "SELECT data FROM parts WHERE record = ? ORDER BY id LIMIT ? OFFSET ?"
        count = -1 if stop < 0 else stop + 1 - start
        with self._transaction():
            return [
                [data for (data,) in self._db.execute(select, (self._use(owner, k), count, start))]
                for k in keys
            ]

    def append(self, owner: str, key: str, parts: Sequence[bytes]) -> bool:
        with self._transaction():
            if record := self._use(owner, key):
                self._add(record, parts)
        return bool(record)

    def replace_first(self, owner: str, key: str, part: bytes) -> bool:
        update = "UPDATE parts SET data = ? WHERE id = (SELECT min(id) FROM parts WHERE record = ?)"
        with self._transaction():
            if record := self._use(owner, key):
                self._db.execute(update, (part, record))
                self._account_for(record)
        return bool(record)

    def remove(self, owner: str, key: str, part: bytes) -> bool:
        with self._transaction():
            record = self._use(owner, key)
            delete = "DELETE FROM parts WHERE record = ? AND data = ?"
            if found := bool(self._db.execute(delete, (record, part)).rowcount):
                self._account_for(record)
        return found

    def delete(self, owner: str, key: str) -> bool:
        with self._transaction():
            delete = "DELETE FROM records WHERE owner = ? AND key = ?"
            return bool(self._db.execute(delete, (owner, key)).rowcount)

    def _prepare(self, path: Path | None) -> None:
        self._is_new()  # so that a file which is not ours is left as it is
        for suffix in ("", "-wal", "-shm") if path else ():
            with suppress(FileNotFoundError):
                if (file := Path(f"{path}{suffix}")).stat().st_mode & 0o077:
                    file.chmod(0o600)
        for setting in (
            "journal_mode = WAL",
            f"journal_size_limit = {2**24}",
            "synchronous = NORMAL",
            "temp_store = MEMORY",
            "foreign_keys = ON",
            f"secure_delete = {'ON' if path else 'OFF'}",
        ):
            self._db.execute(f"PRAGMA {setting}")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA if self._is_new() else ():
                self._db.execute(statement)

    def _is_new(self) -> bool:
        """Whether the database is empty. Raises `OSError` if it is neither that nor readable."""
        if not self._number("SELECT count(*) FROM sqlite_master"):
            return True
        if self._number("PRAGMA application_id") != _APPLICATION_ID:
            raise OSError("it is another program's database")
        if (version := self._number("PRAGMA user_version")) != FORMAT_VERSION:
            raise OSError(
                f"its format has version {version}, and this gateway reads only {FORMAT_VERSION}"
            )
        return False

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, _as_os_error(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.execute("DELETE FROM records WHERE used <= ?", (time.time() - self._ttl,))
            yield

    def _use(self, owner: str, key: str) -> int:
        """Mark a record as used, and return its id, or 0 if there is none."""
        record = self._number("SELECT id FROM records WHERE owner = ? AND key = ?", owner, key)
        self._db.execute("UPDATE records SET used = ? WHERE id = ?", (time.time(), record))
        return record

    def _add(self, record: int, parts: Sequence[bytes]) -> None:
        insert = "INSERT INTO parts (record, data) VALUES (?, ?)"
        self._db.executemany(insert, [(record, part) for part in parts])
        self._account_for(record)

    def _account_for(self, record: int) -> None:
        """Note a record's new size, and evict others until the database is within its bound."""
        size = self._number("SELECT sum(length(data)) FROM parts WHERE record = ?", record)
        if size > self._most_bytes:
            raise RecordTooLarge
        self._db.execute("UPDATE records SET size = ? WHERE id = ?", (size, record))
        while self._bytes_in_use() > self._most_bytes:
            self._db.execute("DELETE FROM records WHERE id = ?", (self._victim(record),))

    def _bytes_in_use(self) -> int:
        pages = self._number("PRAGMA page_count") - self._number("PRAGMA freelist_count")
        return pages * self._number("PRAGMA page_size")

    def _victim(self, spared: int) -> int:
        oldest = "SELECT id FROM records WHERE owner = ? AND id != ? ORDER BY used LIMIT 1"
        for (owner,) in self._db.execute("SELECT owner FROM owners ORDER BY size DESC").fetchall():
            if record := self._number(oldest, owner, spared):
                return record
        raise RecordTooLarge  # and the rollback brings the others back

    def _number(self, query: str, *values: object) -> int:
        """The one number that a query gives, or 0 if it gives none."""
        rows = self._db.execute(query, values).fetchall()
        return int(rows[0][0]) if rows else 0


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(str(error)) from None
