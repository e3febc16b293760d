"""The files that a run ends by writing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llm_proto.errors import SetupError


def writable(path: Path) -> Path:
    """Check that a file can be written: now, and not after a long run."""
    path = path.expanduser()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"Cannot write {path}: it is a folder, or it is read-only.")
    return path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
