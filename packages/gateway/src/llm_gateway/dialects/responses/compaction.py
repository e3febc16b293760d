"""Compaction: the model writes a summary, which then stands for the items before it."""

from collections.abc import Callable, Sequence

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.json_text import encode_json

ASK_FOR_SUMMARY = (
    "Stop here, and call no tool. Write a summary of this conversation for an assistant who will "
    "go on with it and cannot see it. Give what the user wants and has ruled out, what has been "
    "done and found, and what is left to do. Keep names, paths and numbers exact."
)
BEFORE_SUMMARY = "The conversation so far has been replaced by this summary. Go on from it.\n\n"
TRIGGER = "compaction_trigger"

_MOST_BYTES_A_TOKEN = 16


def since_compaction(items: Sequence[tuple[Json, str]]) -> Sequence[tuple[Json, str]]:
    """The items, with their places, less those that the answer to a trigger has summed up."""
    for i in reversed(range(1, len(items))):
        if items[i][0].get("type") == "compaction" and items[i - 1][0].get("type") == TRIGGER:
            return [*(one for one in items[: i - 1] if _lasts(one[0])), *items[i:]]
    return items


def retained(items: Sequence[Json], tokens: int, count: Callable[[str], int]) -> list[Json]:
    """What stays beside a summary: instructions, tools, and the user's last `tokens` of words."""
    kept = []
    for item in reversed(items):
        is_users = item.get("role") == "user"
        if is_users and tokens >= 0:
            text = encode_json(item.get("content")).decode()
            tokens -= count(text) if len(text) <= _MOST_BYTES_A_TOKEN * tokens else tokens + 1
        if _lasts(item) or (is_users and tokens >= 0):
            kept.append(item)
    return kept[::-1]


def _lasts(item: Json) -> bool:
    is_setting = item.get("type") in ("additional_tools", "configuration_update")
    return is_setting or item.get("role") in ("system", "developer")
