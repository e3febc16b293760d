"""Numbers for names, on which all of a gateway's processes agree."""

import mmap

import numpy as np

from llm_gateway.telemetry.process_lock import ProcessLock


class SharedNames:
    """Gives each name the next free number, for good. Make it before the processes fork."""

    def __init__(self, most: int, characters: int) -> None:
        kind = np.dtype((np.str_, characters))
        self._names = np.frombuffer(mmap.mmap(-1, most * kind.itemsize), kind)
        self._count = np.frombuffer(mmap.mmap(-1, 8), np.int64)
        self._lock = ProcessLock()
        self._known: dict[str, int] = {}  # to this process

    def __getitem__(self, number: int) -> str:
        return str(self._names[number])

    def number(self, name: str) -> int | None:
        """The name's number, or None if it is new and none is free."""
        if name not in self._known:
            with self._lock:
                count = int(self._count[0])
                self._known |= {self[i]: i for i in range(len(self._known), count)}
                if name not in self._known and count < len(self._names):
                    self._names[count], self._known[name] = name, count
                    self._count[0] += 1
        return self._known.get(name)
