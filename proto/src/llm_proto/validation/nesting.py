"""Bounds the structure of a JSON text before it is decoded.

Whatever walks the value later, such as a template or an encoder, then has stack enough and little
to do.
"""

import numpy as np

from llm_proto.errors import InvalidRequest

MAX_NESTING = 256
MAX_CONTAINERS = 2**17
_UNMARKED = bytes(set(range(256)) - set(b'"[]{}'))


def check_nesting(text: str | bytes | bytearray, field: str | None = None) -> None:
    """Raise `InvalidRequest` if a text, valid JSON or not, is too deep or has too many containers.

    With no `field`, the text is a request's body.
    """
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if data.count(b"[") + data.count(b"{") <= MAX_NESTING:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _UNMARKED), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    subject = f"{field}: it" if field else "The body"
    if np.count_nonzero(opens) > MAX_CONTAINERS:
        raise InvalidRequest(f"{subject} has over {MAX_CONTAINERS:,} arrays and objects.", field)
    if np.where(opens[: 2 * MAX_CONTAINERS], 1, -1).cumsum().max(initial=0) > MAX_NESTING:
        raise InvalidRequest(f"{subject} is nested over {MAX_NESTING} deep.", field)
