"""Brings the messages of a chat request, as clients write them, to the parts that a model takes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from llm_gateway.dialects.base import Json
from llm_gateway.dialects.media_parts import CHAT_MEDIA, OTHER_PARTS_REFUSED
from llm_gateway.dialects.places import Kept
from llm_gateway.dialects.rules import unsupported
from llm_proto.errors import InvalidRequest
from llm_text import TextModel
from llm_text.media.source import modality_of

_TEXTS = ("text", "input_text", "output_text")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
# Claude Code's system text begins so. It differs in each conversation, and would spoil the cache.
_BILLING = re.compile(r"x-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^;\s]*;?)*\s*")


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def add_reasoning(message: Json, thought: object) -> None:
    """Append to a chat message's reasoning, which is one text however many blocks it came in."""
    if isinstance(thought, str) and thought:
        message["reasoning"] = "\n\n".join(filter(None, [message.get("reasoning"), thought]))


def plain_messages(messages: Sequence[Any], model: TextModel) -> Iterator[Any]:
    """The messages with only text and media as parts. What is malformed stays, to be refused."""
    found = Counter(source.modality for source in model.media.find(messages))
    surplus = Counter({kind: count - model.media.limit(kind) for kind, count in found.items()})
    for i, given in enumerate(messages):
        if not isinstance(given, dict):
            yield given
            continue
        message = Kept(given, f"messages[{i}]")
        if isinstance(message.get("content"), list):
            message["content"] = list(_parts(message, model, surplus))
        if isinstance(refusal := message.get("refusal"), str) and refusal:  # it is what was said
            said = message.get("content") or []
            parts = said if isinstance(said, list) else [{"type": "text", "text": said}]
            message["content"] = [*parts, text_part(refusal)]
        if message.get("role") in ("system", "developer") and (content := message.get("content")):
            message["content"] = _without_billing(content)
            if not message["content"]:
                continue
        yield message


def text_of(message: Json) -> str:
    """The text of one of `plain_messages`, joined as it is in the prompt."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def _parts(message: Kept, model: TextModel, surplus: Counter[str]) -> Iterator[Any]:
    """A message's parts. Its thoughts move to its `reasoning`."""
    role = message.get("role")
    has_reasoning = message.get("reasoning") or message.get("reasoning_content")
    for i, part in enumerate(message["content"]):
        place = f"{message.place}.content[{i}]"
        match part:
            case {"type": kind} if kind in (*_TEXTS, "refusal"):
                key = "refusal" if kind == "refusal" else "text"
                if not isinstance(text := part.get(key), str):
                    raise InvalidRequest(f"{place}.{key}: expected text.", "messages")
                yield text_part(text)
            case {"type": kind} if kind in _THOUGHTS and role == "assistant":
                if not has_reasoning:
                    add_reasoning(message, _thought(part))
            case {"type": str()} if role == "tool" and (note := _note(part, model, surplus)):
                yield text_part(note)
            case {"type": kind} if kind not in CHAT_MEDIA:
                raise unsupported(f"{place}.type", f"It is {kind!s:.64}. {OTHER_PARTS_REFUSED}")
            case _:
                yield Kept(part, place) if isinstance(part, dict) else part


def _note(part: Json, model: TextModel, surplus: Counter[str]) -> str | None:
    """What stands for a tool's part that the model cannot take, such as the oldest of too many.

    A refusal would end the conversation for good, since an agent sends the part in every turn.
    """
    for source in model.media.find([{"content": [part]}]):
        if surplus[source.modality] <= 0:
            return None
        surplus[source.modality] -= 1
        return f"[The tool's {source.modality} is left out here: this model takes no more.]"
    kind = modality_of(part) or "file"
    return f"[The tool's {kind} is left out here: this model cannot read it.]"


def _thought(part: Json) -> object:
    thought = part.get(part["type"]) or part.get("text")
    if isinstance(thought, list):  # Mistral's has parts of its own
        return "".join(str(one.get("text") or "") for one in thought if isinstance(one, dict))
    return thought


def _without_billing(content: Any) -> Any:
    match content:
        case str() if header := _BILLING.match(content):
            return content[header.end() :]
        case [{"type": "text", "text": str(text)}, *others] if _BILLING.match(text):
            return [text_part(rest), *others] if (rest := _without_billing(text)) else others
    return content
