"""Compares a running gateway's throughput with and without a JSON schema, in alternating rounds."""

import argparse
import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["baker", "sailor", "clerk"]},
    "motto": {"type": "string", "maxLength": 60},
}
# So long that no stream ends early.
_SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}


def rate(url: str, streams: int, tokens: int, options: dict[str, Any]) -> float:
    def count(seed: int) -> int:
        body = {
            "messages": [{"role": "user", "content": "List some people in JSON."}],
            "max_tokens": tokens,
            "seed": seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        data = json.dumps(body | options).encode()
        with urllib.request.urlopen(f"{url}/v1/chat/completions", data) as reply:
            last = [line for line in reply if line.startswith(b"data: {")][-1]
        return int(json.loads(last[6:])["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(count, range(streams))) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    sides: list[dict[str, Any]] = [{"structured_outputs": {"json": _SCHEMA}}, {"ignore_eos": True}]
    rate(args.url, 1, 1, sides[0])  # it compiles the grammar
    pairs = [
        [rate(args.url, args.streams, args.tokens, s) for s in sides] for _ in range(args.rounds)
    ]
    ratios = sorted(constrained / free for constrained, free in pairs)
    constrained, free = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"{constrained:.0f} against {free:.0f} tokens/s: "
        f"median ratio {statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
    )


if __name__ == "__main__":
    main()
