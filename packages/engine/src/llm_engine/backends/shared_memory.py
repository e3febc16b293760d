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
    """Shared zeros, which take memory only where they are written.

    The size of /dev/shm does not limit them.
    """

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor = descriptor
        self.memory = memoryview(mmap.mmap(descriptor, 0))[_HEADER:]

    @classmethod
    def create(cls, size: int) -> tuple[Self, SegmentHandle] | None:
        """Returns a new segment and its handle, or None where the system has no such memory."""
        try:
            descriptor, mark = os.memfd_create("throughline"), secrets.token_bytes(16)
            os.write(descriptor, mark)
            os.ftruncate(descriptor, _HEADER + size)
            return cls(descriptor), (os.getpid(), descriptor, mark)
        except (AttributeError, OSError):
            return None

    @classmethod
    def attach(cls, handle: SegmentHandle) -> Self | None:
        """Maps another process's segment. Returns None if it is out of reach, as in a container."""
        process, number, mark = handle
        path = Path(f"/proc/{process:d}/fd/{number:d}")
        try:
            if not str(path.readlink()).startswith("/memfd:throughline"):
                return None
            found = cls(os.open(path, os.O_RDWR))
            return found if os.pread(found._descriptor, len(mark), 0) == mark else None
        except OSError:
            return None
