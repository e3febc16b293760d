"""Reads the first exchange of each conversation in a ShareGPT file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_proto.errors import SetupError

_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def read_exchanges(path: Path) -> list[tuple[str, str]]:
    """Each is a prompt and its reply."""
    try:
        data = path.read_bytes()
        records = list(_records(data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not JSON or JSON lines in Unicode: {error}.") from None
    if exchanges := [exchange for exchange in map(_first_exchange, records) if exchange]:
        return exchanges
    raise SetupError(
        f"{path} has no conversation with a prompt and a reply. Expected records such as "
        '{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}.'
    )


def _records(text: str) -> Iterator[Any]:
    decoder, place = json.JSONDecoder(), 0
    while (gap := _BETWEEN_VALUES.match(text, place)) and gap.end() < len(text):
        value, place = decoder.raw_decode(text, gap.end())
        yield from value if isinstance(value, list) else [value]


def _first_exchange(record: Any) -> tuple[str, str] | None:
    prompt = None
    match record:
        case {"conversations": list(turns)} | {"messages": list(turns)}:
            for turn in turns:
                match turn:
                    case {"from": who, "value": str(text)} | {"role": who, "content": str(text)}:
                        if who in ("human", "user"):
                            prompt = _valid(text)
                        elif prompt and who != "system":
                            return prompt, _valid(text)
    return None


def _valid(text: str) -> str:
    """Scraped chats have emoji that were cut in half."""
    return text.encode(errors="replace").decode()
