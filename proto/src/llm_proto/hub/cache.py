"""Keeps what is made from a model's files on disk, so that only its first start makes it."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from llm_proto.errors import SetupError


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "throughline")
    try:
        return Path(os.environ.get("THROUGHLINE_CACHE_ROOT") or usual).expanduser()
    except RuntimeError:  # this user has no home
        return Path(os.devnull)


def cached_folder(kind: str, sources: Iterable[bytes], write: Callable[[Path], None]) -> Path:
    """The folder that `write` fills from `sources`, which must cover all that it depends on.

    It appears whole or not at all, and is made again if a file in it has changed. Another user's is
    not taken. Where the cache cannot be written, it lasts as long as this process.
    """
    digests = b"".join(hashlib.sha256(part).digest() for part in sources)
    key = hashlib.sha256(b"%d %b" % (os.getuid(), digests)).hexdigest()
    folder = cache_root() / kind / key[:32]
    if _is_whole(folder):
        return folder
    with suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            (own := Path(scratch, "new")).mkdir(0o700)
            write(own)
            (own / "checksum").write_bytes(_checksum(own))
            if folder.exists() and not _is_whole(folder):
                folder.rename(Path(scratch, "old"))
            own.rename(folder)  # this fails if another process was first
    if _is_whole(folder):
        return folder
    try:
        own = Path(tempfile.mkdtemp(prefix="throughline-"))
    except OSError:
        raise SetupError(
            f"This model needs a few files to be made, and neither {cache_root()} nor a temporary "
            "folder can be written. Set THROUGHLINE_CACHE_ROOT to a folder that can."
        ) from None
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    write(own)
    return own


def _is_whole(folder: Path) -> bool:
    try:
        is_own = folder.stat().st_uid == os.getuid()
        return is_own and (folder / "checksum").read_bytes() == _checksum(folder)
    except OSError:
        return False


def _checksum(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.*")):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest().encode()
