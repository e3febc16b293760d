"""Memory that a node's processes share. It has no name, and so cannot outlive them."""

import mmap
import os
import secrets
import weakref
from pathlib import Path
from typing import Self

SegmentHandle = tuple[int, int, bytes]  # its maker's process and descriptor, and its mark

_HEADER = mmap.PAGESIZE


class SharedMemorySegment:
    """Zeros, which take memory only where they are written. /dev/shm's size does not limit it."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor = descriptor
        self.memory = memoryview(mmap.mmap(descriptor, 0))[_HEADER:]

    @classmethod
    def create(cls, size: int) -> tuple[Self, SegmentHandle] | None:
        """None where the system has no such memory."""
        try:
            descriptor, mark = os.memfd_create("throughline"), secrets.token_bytes(16)
            os.write(descriptor, mark)
            os.ftruncate(descriptor, _HEADER + size)
            return cls(descriptor), (os.getpid(), descriptor, mark)
        except (AttributeError, OSError):
            return None

    @classmethod
    def attach(cls, handle: SegmentHandle) -> Self | None:
        """None if its maker is out of reach, as in another container."""
        process, number, mark = handle
        path = Path(f"/proc/{process:d}/fd/{number:d}")
        try:
            if not str(path.readlink()).startswith("/memfd:throughline"):
                return None
            found = cls(os.open(path, os.O_RDWR))
            return found if os.pread(found._descriptor, len(mark), 0) == mark else None
        except OSError:
            return None
