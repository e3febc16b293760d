"""Keeps Python's garbage collector out of a process's large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Torch's objects live as long as the process, so searching them for garbage is wasted."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
