"""Compares a running gateway's throughput with and without a JSON schema, in alternating rounds."""

from functools import partial

from harness.cli import Args, Script
from harness.client import Json, Stream, all_at_once
from harness.rounds import alternate, compare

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
_CONSTRAINED: Json = {"structured_outputs": {"json": _SCHEMA}}
_FREE: Json = {"ignore_eos": True}


def rate(url: str, streams: int, tokens: int, options: Json) -> float:
    body = {
        "messages": [{"role": "user", "content": "List some people in JSON."}],
        "max_tokens": tokens,
        **options,
    }
    requests = [Stream(f"{url}/v1/chat/completions", body | {"seed": i}) for i in range(streams)]
    replies, seconds = all_at_once(Stream.read, requests)
    return sum(reply.output_tokens for reply in replies) / seconds


def main(args: Args) -> None:
    rate(args.url, 1, 1, _CONSTRAINED)  # which compiles the grammar
    sides = [partial(rate, args.url, args.streams, args.tokens, o) for o in (_CONSTRAINED, _FREE)]
    constrained, free = alternate(sides, args.rounds)
    print(f"With a schema and without: {compare(constrained, free, 'tokens/s')}")


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    script.add_count("--streams", 32)
    script.add_count("--tokens", 96, "Of each reply.")
    script.add_count("--rounds", 5)
    script.run(main)
