"""What passes between the engine and the process that compiles its grammars."""

from typing import Any, NamedTuple

import msgspec


class CompileQuota(NamedTuple):
    """The most time and memory that one grammar may take to compile."""

    seconds: int = 30  # of CPU time
    memory_bytes: int = 2**31

    def __str__(self) -> str:
        return f"{self.seconds} s or {self.memory_bytes / 2**30:.2g} GiB"


class CompileRequest(msgspec.Struct):
    """A grammar to compile. It and its reply go as MessagePack, over a socket of their own."""

    source: str
    quota: CompileQuota


class Compiled(msgspec.Struct, tag=True):
    """The reply for a good grammar."""

    grammar: str  # as xgrammar serializes it


class Refused(msgspec.Struct, tag=True):
    """The reply for a bad grammar. One that passes its quota gets none."""

    cause: str


CompileReply = Compiled | Refused


def tokenizer_info(tokens: list[bytes]) -> Any:
    """The vocabulary, as both ends must describe it to xgrammar."""
    import xgrammar

    # It insists on a stop token. Each request brings its own.
    blank = [i for i, token in enumerate(tokens) if not token] or [len(tokens) - 1]
    return xgrammar.TokenizerInfo(tokens, vocab_size=len(tokens), stop_token_ids=blank[:1])
