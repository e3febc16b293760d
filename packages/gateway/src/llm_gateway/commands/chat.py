"""`gateway chat`: talks to a running gateway in the terminal."""

import http.client
import json
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llm_gateway.settings import ChatSettings
from llm_gateway.transport.access import own_key
from llm_proto.errors import SetupError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not steer the terminal


def chat(settings: ChatSettings) -> None:
    prompt = settings.system_prompt
    messages = [{"role": "system", "content": prompt}] if prompt else []
    if settings.quick is not None:
        _reply(settings, [*messages, {"role": "user", "content": settings.quick}])
        return
    _show(f"Chatting with {_model(settings)}. Ctrl-C stops a reply, and Ctrl-D ends the chat.\n")
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` line editing and a history)
    with suppress(EOFError):
        while True:
            if not (line := input("> ").strip()):
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _reply(settings, asked)}]
            except SetupError as error:
                print(_CONTROLS.sub("", str(error)), file=sys.stderr)
    print()


def _model(settings: ChatSettings) -> str:
    with _open(settings, "models") as listing, suppress(ValueError, LookupError, TypeError):
        cards = json.load(listing)["data"]
        able = [card for card in cards if "task" not in card or card["task"] == "generate"]
        return settings.model_name or str(able[0]["id"])
    raise SetupError(f"{settings.url} lists no model to chat with. Is it a gateway's URL?")


def _reply(settings: ChatSettings, messages: list[dict[str, str]]) -> str:
    body = {"model": settings.model_name, "messages": messages, "stream": True}
    text, thinking = "", False
    try:
        for delta in _deltas(settings, body | {"max_tokens": settings.max_tokens}):
            if (thought := delta.get("reasoning")) and sys.stdout.isatty():
                _show(thought, dim=True)
                thinking = True
            if piece := delta.get("content"):
                _show("\n\n" * thinking + piece)
                text, thinking = text + piece, False
    except KeyboardInterrupt:
        if settings.quick is not None:
            raise
    finally:
        print()
    return text


def _deltas(settings: ChatSettings, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with (
        _open(settings, "chat/completions", body) as reply,
        suppress(OSError, http.client.HTTPException),
    ):
        for line in reply:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: "):
                if error := (event := json.loads(line[6:])).get("error"):
                    raise SetupError(error["message"])
                yield from (choice["delta"] for choice in event["choices"])
    raise SetupError("The connection was lost before the reply was complete.")


def _open(settings: ChatSettings, route: str, body: dict[str, Any] | None = None) -> Any:
    key = settings.api_key or own_key()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    url = f"{settings.url.rstrip('/').removesuffix('/v1')}/v1/{route}"
    try:
        data = None if body is None else json.dumps(body).encode()
        return urllib.request.urlopen(urllib.request.Request(url, data, headers))
    except urllib.error.HTTPError as error:
        with suppress(ValueError, LookupError, TypeError):
            raise SetupError(json.load(error)["error"]["message"]) from None
        raise SetupError(f"{url} answered {error.code}.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(f"Cannot reach {url}: {error}. Is `gateway serve` running?") from None


def _show(text: str, dim: bool = False) -> None:
    text = _CONTROLS.sub("", text)
    print(f"\x1b[2m{text}\x1b[0m" if dim else text, end="", flush=True)
