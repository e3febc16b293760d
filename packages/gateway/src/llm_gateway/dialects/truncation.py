"""Shortens a conversation, for Responses' `truncation: "auto"`."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from llm_gateway.dialects.base import Json

Fits = Callable[[list[Json]], bool]

_MOST_DEFAULT_ROOM = 8192
_INSTRUCTING = ("system", "developer")
_MOST_CHARACTERS_A_TOKEN = 16
_CUTS = 512  # the lengths that a search chooses among


def room_for_reply(asked: int | None, context: int) -> int:
    """The tokens to leave free after the prompt. Many callers ask for far more than they need."""
    return max(min(asked, context // 2) if asked else min(context // 4, _MOST_DEFAULT_ROOM), 1)


def shortened(
    messages: list[Json], context: int, room: int, room_after: Callable[[list[Json]], int]
) -> list[Json]:
    """Shorten a conversation that leaves less than `room`, as `room_after` counts it.

    Whole turns go first. Only if the last leaves less than the default room too does it lose its
    oldest calls, and then the beginnings of its longest texts.
    """

    def fits(tried: list[Json]) -> bool:
        return room_after(tried) >= room

    kept = newest_turns(messages, fits)
    if room_after(kept) >= min(room, room_for_reply(None, context)):
        return kept
    kept = _newest(kept, _starts(kept, "assistant"), (*_INSTRUCTING, "user"), fits)
    if fits(kept):
        return kept
    characters = sum(len(str(message.get("content"))) for message in kept)
    longest = min(characters, _MOST_CHARACTERS_A_TOKEN * context)
    lengths = range(1, longest, longest // _CUTS + 1)
    fitting = bisect.bisect(lengths, False, key=lambda length: not fits(_endings(kept, length)))
    return _endings(kept, lengths[fitting - 1]) if fitting else kept


def newest_turns(messages: Sequence[Json], fits: Fits) -> list[Json]:
    """The most turns that fit, or else only the last. System messages stay."""
    return _newest(messages, _starts(messages, "user"), _INSTRUCTING, fits)


def _newest(
    messages: Sequence[Json], starts: list[int], spared: Sequence[str], fits: Fits
) -> list[Json]:
    """The messages from the earliest of `starts` that fits, or else from the last.

    Those of the `spared` roles all stay. The tries grow from the end, so their cost follows what is
    kept.
    """
    starts = starts[::-1] or [0]

    def kept(older: int) -> list[Json]:
        start = starts[older]
        return [*(m for m in messages[:start] if m["role"] in spared), *messages[start:]]

    low, high = 0, 1
    while high < len(starts) and fits(kept(high)):
        low, high = high, 2 * high
    tried = range(low + 1, min(high, len(starts)))
    return kept(low + bisect.bisect_left(tried, True, key=lambda older: not fits(kept(older))))


def _starts(messages: Sequence[Json], role: str) -> list[int]:
    """The indices of a role's messages, but for those between a call and its result."""
    starts: list[int] = []
    called_at: dict[str, int] = {}
    for i, message in enumerate(messages):
        if message["role"] == role:
            starts.append(i)
        called_at |= {str(call["id"]): i for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            del starts[bisect.bisect(starts, called_at.get(str(message.get("tool_call_id")), i)) :]
    return starts


def _endings(messages: list[Json], length: int) -> list[Json]:
    """Cut each text but the instructions down to its last `length` characters."""

    def ending(content: Any) -> Any:
        match content:
            case str():
                return content[-length:]
            case list():
                return list(map(ending, content))
            case {"text": str(text)}:
                return content | {"text": text[-length:]}
        return content

    return [
        m if m["role"] in _INSTRUCTING else m | {"content": ending(m.get("content"))}
        for m in messages
    ]
