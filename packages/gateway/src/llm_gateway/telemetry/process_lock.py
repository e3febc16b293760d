"""A lock for the state that a gateway's processes share."""

import fcntl
import tempfile


class ProcessLock:
    """A lock among forked processes, which the kernel frees if its holder dies.

    Make it before they fork. Do not await inside: the whole process holds it.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN)
