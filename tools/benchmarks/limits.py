"""Times a gateway's refusal of requests that pass a limit, most of them as large as a body may be.

It exits with status 1 if one is accepted, or takes a second.
"""

import base64
import io
import json
import random
import statistics
import string
import sys
import time
from collections.abc import Callable, Iterator

import httpx2
from harness.cli import MODEL, VISION_MODEL, Args, Script
from harness.client import Json
from harness.servers import serving
from PIL import Image

Case = tuple[str, str, Json]
_BODY = 8 * 2**20 - 4096
_ASK = {"role": "user", "content": "Hello"}


def _completion(name: str, **fields: object) -> Case:
    return name, "/v1/completions", {"prompt": "Hello", "max_tokens": 1} | fields


def _chat(name: str, **fields: object) -> Case:
    return name, "/v1/chat/completions", {"messages": [_ASK], "max_tokens": 1} | fields


def _filled(item: object) -> list[object]:
    return [item] * (_BODY // (len(json.dumps(item)) + 2))


def text_cases() -> Iterator[Case]:
    words = "".join(random.choices(string.ascii_lowercase + "    ", k=_BODY))
    yield _completion("body", prompt=words * 2)
    yield _completion("prompt of words", prompt=words)
    yield _completion("prompt of one word", prompt=words.replace(" ", "a"))
    yield _completion("prompt of token ids", prompt=_filled(1))
    yield _completion("prompts", prompt=_filled("a"))
    yield _chat("one message", messages=[_ASK | {"content": words}])
    yield _chat("text of many messages", messages=[_ASK | {"content": words[:450]}] * 16_384)
    yield _chat("messages", messages=[_ASK] * 130_000)
    yield _completion("arrays", unknown=_filled([]))
    yield _completion("n", n=10**9)
    yield _completion("stop strings", stop=_filled("a"))
    yield _completion("one stop string", stop=words)
    yield _completion("logit_bias", logit_bias=dict.fromkeys(range(600_000), 1))
    yield _completion("bad_words", bad_words=_filled("a"))
    yield _chat("tools", tools=[{"function": {"name": f"f{i}"}} for i in range(60_000)])
    yield _completion("subschemas", guided_json={"properties": {i: {} for i in range(130_000)}})
    yield _completion("enum", guided_json={"enum": list(range(900_000))})
    yield _completion("size of a schema", guided_json={"const": words})
    choices = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]
    yield _completion("choices of a schema", guided_json={"allOf": choices})
    yield _completion("required names", guided_json={"required": list(map(str, range(700_000)))})
    yield _completion("names of properties", guided_json={"properties": {words: {}}})
    yield _completion("boolean subschemas", guided_json={"anyOf": _filled(True)})
    patterns = {i: {"pattern": f"^(?=.*{i})[a-z0-9]{{3,{i + 5}}}$"} for i in range(60_000)}
    yield _completion("patterns", guided_json={"properties": patterns})
    yield _completion("regex", guided_regex=words)
    yield _completion("choice", guided_choice=_filled("a"))
    yield "/tokenize", "/tokenize", {"prompt": words}


def image_cases() -> Iterator[Case]:
    def png(side: int) -> bytes:
        Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def asking(
        name: str, *files: bytes, encode: Callable[[bytes], bytes] = base64.b64encode
    ) -> Case:
        urls = [f"data:image/png;base64,{encode(file).decode()}" for file in files]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return _chat(name, messages=[_ASK | {"content": parts}])

    yield asking("body, with images", bytes(2**26))
    yield asking("images", *[png(8000)] * 9)
    yield asking("tokens of images", *[png(8000 - i) for i in range(8)])
    yield asking("an image's file", png(64) + bytes(47 * 2**20))
    yield asking("the same, in lines", png(64) + bytes(46 * 2**20), encode=base64.encodebytes)
    yield asking("an image's pixels", png(12_000))


def refuses_in_time(client: httpx2.Client, case: Case, rounds: int) -> bool:
    name, route, fields = case
    body, seconds = json.dumps(fields).encode(), []
    for _ in range(rounds):
        start = time.perf_counter()
        reply = client.post(route, content=body, headers={"content-type": "application/json"})
        seconds.append(time.perf_counter() - start)
    print(
        f"{name:22} {len(body) / 2**20:5.1f} {statistics.median(seconds) * 1000:7.0f} "
        f"{max(seconds) * 1000:7.0f}  {reply.status_code} {reply.text[:110]!r}",
    )
    return reply.status_code in (400, 413) and max(seconds) < 1


def main(args: Args) -> None:
    models = {MODEL: text_cases(), VISION_MODEL: image_cases()}
    print(f"{'over the limit':22} {'MiB':>5} {'ms':>7} {'most':>7}  reply")
    missed = []
    for model, cases in models.items():
        with (
            serving(model) as gateway,
            # Unlike urllib, it reads a refusal that comes before the whole body has been sent.
            httpx2.Client(base_url=gateway.url, timeout=120, trust_env=False) as client,
        ):
            missed += [case[0] for case in cases if not refuses_in_time(client, case, args.rounds)]
    if missed:
        sys.exit(f"Not refused within a second: {', '.join(missed)}.")


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_count("--rounds", 5)
    script.run(main)
