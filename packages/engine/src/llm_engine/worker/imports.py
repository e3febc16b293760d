"""Keeps Python's garbage collector out of a process's large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Hide what the block creates from the collector: torch's objects live for ever anyway."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
