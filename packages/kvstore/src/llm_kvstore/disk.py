"""The disk tier.

Format 1 is a folder with a file `FORMAT`, and `blocks/<key in hex>`: the digest, then the block.
A block is written under another name and renamed. Nothing is synced: what a power cut tears fails
its digest.
"""

import errno
import fcntl
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llm_kvstore.memory import Block
from llm_kvstore.protocol import DIGEST_BYTES
from llm_proto.errors import SetupError

_FORMAT = b"throughline kvstore 1\n"
_SECTOR = 4096


class Disk:
    name = "disk"

    def __init__(self, folder: Path, capacity: int) -> None:
        self.used = 0
        self._capacity = capacity
        self._folder = folder / "blocks"
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        try:
            self._claim = _claim(folder)
            self._folder.mkdir(exist_ok=True)
            self._scan()
        except OSError as error:
            raise SetupError(f"Cannot use the folder {folder}: {error.strerror}.") from None

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return [key in self._sizes for key in keys]

    def touch(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in filter(self._sizes.__contains__, keys):
                self._sizes.move_to_end(key)

    def read(self, block: Block) -> bool:
        if block.key not in self._sizes:
            return False
        try:
            with self._path(block.key).open("rb") as file:
                block.digest = file.read(DIGEST_BYTES)
                file.readinto(block.data)
                with suppress(OSError):
                    os.utime(file.fileno())  # the order of use, for the next start
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # not its fault
                self.drop(block.key)
            raise
        return True

    def write(self, block: Block) -> None:
        """Only one thread writes."""
        size, part = _cost(DIGEST_BYTES + len(block.data)), self._folder / "part"
        if size > self._capacity:
            return
        self._shrink(self._capacity - size)
        try:
            with part.open("wb") as file:
                file.write(block.digest)
                file.write(block.data)
            part.replace(self._path(block.key))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._shrink(self.used - 2 * size)  # so that the next one fits
            part.unlink(missing_ok=True)
            raise
        with self._lock:
            self._sizes[block.key], self.used = size, self.used + size

    def drop(self, key: bytes) -> None:
        with self._lock:
            self.used -= self._sizes.pop(key, 0)
        self._path(key).unlink(missing_ok=True)

    def _shrink(self, size: int) -> None:
        while self.used > max(size, 0):
            with self._lock:
                oldest = next(iter(self._sizes), None)
            if oldest is not None:
                self.drop(oldest)

    def _scan(self) -> None:
        (self._folder / "part").unlink(missing_ok=True)
        with os.scandir(self._folder) as entries:
            named = [entry for entry in entries if re.fullmatch("[0-9a-f]{64}", entry.name)]
            files = [(entry.stat(), entry.name) for entry in named if entry.is_file()]
        for stat, name in sorted(files, key=lambda file: file[0].st_mtime_ns):
            self._sizes[bytes.fromhex(name)] = _cost(stat.st_size)
        self.used = sum(self._sizes.values())
        self._shrink(self._capacity)

    def _path(self, key: bytes) -> Path:
        return self._folder / key.hex()


def _claim(folder: Path) -> int:
    """Returns a descriptor whose lock keeps other stores out."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (marker := folder / "FORMAT").exists() and (folder / "blocks").exists():
        raise SetupError(
            f"{folder} has a `blocks` that is not a KV store's. Choose another folder."
        )
    descriptor = os.open(marker, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (found := os.read(descriptor, 100)):
            os.write(descriptor, _FORMAT)
        elif found != _FORMAT:
            raise SetupError(
                f"{folder} has the format {found.decode(errors='replace').strip()!r}, and this "
                f"release reads {_FORMAT.decode().strip()!r}. Choose another folder."
            )
    except (OSError, SetupError) as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise SetupError(f"Another KV store is using {folder}.") from None
        raise
    return descriptor


def _cost(size: int) -> int:
    return max(-(-size // _SECTOR), 1) * _SECTOR
