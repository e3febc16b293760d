"""Turns running out of memory at start-up into one message. It imports no torch, which may fail."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from llm_proto.errors import SetupError

# Torch, CUDA, safetensors and the dynamic loader have no type for it, only their words.
_SIGNS = re.compile(
    r"out of memory|can(not|'t) allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED"
    r"|failed to map segment|cannot map zero-fill pages|can't start new thread",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_SIGNS.search(str(error)))


@contextmanager
def out_of_memory_explained() -> Iterator[None]:
    """Turn any library's failure to get memory into a `SetupError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SetupError) or not is_out_of_memory(error):
            raise
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise SetupError(
            f"There is too little memory to start ({cause[:300]}). Free some, raise this process's "
            "limits (see `ulimit -a`), or use a smaller model or --quantization."
        ) from None
