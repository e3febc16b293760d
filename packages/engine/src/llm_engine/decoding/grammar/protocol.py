"""What passes between the engine and the process that compiles its grammars."""

from typing import NamedTuple

COMPILED, REFUSED = b"+", b"-"  # a reply's first byte; the grammar or the cause follows


class CompileQuota(NamedTuple):
    """What one grammar may take to compile."""

    seconds: int = 30  # of CPU time
    memory_bytes: int = 2**31

    def __str__(self) -> str:
        return f"{self.seconds} s or {self.memory_bytes / 2**30:.2g} GiB"
