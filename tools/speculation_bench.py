"""Compares a server that speculates with one that does not, on real text and in alternating rounds.

Every reply must be the same on both.
"""

import argparse
import functools
import itertools
import json
import secrets
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from cluster import MODEL, gateway

_QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I make a good tomato soup?",
    "Write a Python function that checks whether a number is prime.",
    "What should I see on a weekend in Rome?",
    "Explain how vaccines work.",
    "Write an email that asks my landlord to fix the heating.",
    "What is the difference between a stock and a bond?",
]
_STYLES = ["", " Answer in detail.", " I am ten years old.", " Begin with the main point."]
_CODE = """def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, points = line.strip().split(",")
            scores[name] = scores.get(name, 0) + int(points)
    return scores


def print_winners(path, count=3):
    scores = read_scores(path)
    ranked = sorted(scores.items(), key=lambda item: item[1], reverse=True)
    for place, (name, points) in enumerate(ranked[:count], start=1):
        print(f"{place}. {name} has {points} points")
"""
_PROSE = (
    "The town library opened in 1921 in a room above the bakery. At first it had four hundred "
    "books, most of them gifts from a retired teacher. It moved to the old mill after the flood of "
    "1953, and a reading room for children was added ten years later. Today it lends tools and "
    "musical instruments as well as books. Volunteers keep it open on Sundays, and every autumn "
    "they hold a sale that pays for the next year's magazines."
)
_EDITS = [
    f"Add a docstring to each function, and give the whole code.\n\n```python\n{_CODE}```",
    f"Rename `scores` to `totals` in this code.\n\n```python\n{_CODE}```",
    f"Correct the spelling in this text: {_PROSE.replace('bakery', 'bakry')}",
    f"Repeat this text word for word: {_PROSE}",
]
_CHATS = [question + style for style, question in itertools.product(_STYLES, _QUESTIONS)]


class Workload(NamedTuple):
    messages: list[str]
    clients: int
    tokens: int
    temperature: float = 0


WORKLOADS = {
    "edit": Workload(_EDITS, 1, 192),
    "chat": Workload(_QUESTIONS, 1, 96),
    "sampled": Workload(_QUESTIONS, 1, 96, 0.8),
    "chat8": Workload(_QUESTIONS, 8, 96),
    "chat32": Workload(_CHATS, 32, 64),
    "sampled32": Workload(_CHATS, 32, 64, 0.8),
    "prefill": Workload([_PROSE * 10] * 2, 2, 1),
}


def ask(url: str, work: Workload, seed: int, message: str) -> tuple[str, int]:
    """The reply, and its tokens; the prompt's, if it has only one."""
    body = {
        "messages": [{"role": "user", "content": message}],
        "max_tokens": work.tokens,
        "temperature": work.temperature,
        "seed": seed,
        "cache_salt": secrets.token_hex(8),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        *chunks, last = (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    return text, last["usage"]["completion_tokens" if work.tokens > 1 else "prompt_tokens"]


def rates(urls: list[str], work: Workload, number: int) -> list[float]:
    """Of one round. The servers take turns at each group of requests, since the machine drifts."""
    seconds, tokens = dict.fromkeys(urls, 0.0), 0
    for turn, start in enumerate(range(0, len(work.messages), work.clients), number):
        replies = []
        for url in urls[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            with ThreadPoolExecutor(work.clients) as pool:
                send = functools.partial(ask, url, work, number)
                replies.append(list(pool.map(send, work.messages[start:][: work.clients])))
            seconds[url] += time.perf_counter() - began
        if any(each != replies[0] for each in replies):
            raise SystemExit(f"The replies differ: {replies}")
        tokens += sum(count for _, count in replies[0])
    return [tokens / seconds[url] for url in urls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--speculative-config", nargs="+", default=["ngram"], metavar="JSON")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder, urls = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number, config in enumerate(["none", *args.speculative_config]):
            flags, log = [f"--speculative-config={config}"], folder / f"{number}.log"
            urls.append(stack.enter_context(gateway(args.model, flags, 1, log)).url)
        rates(urls, Workload(["Tell me about bees."], 1, 48), 0)
        for name in args.only:
            rounds = [rates(urls, WORKLOADS[name], number) for number in range(args.rounds)]
            plain, *others = zip(*rounds, strict=True)
            for config, own in zip(args.speculative_config, others, strict=True):
                ratios = sorted(a / b for a, b in zip(own, plain, strict=True))
                print(
                    f"{name}, {config}: {statistics.median(own):.1f} against "
                    f"{statistics.median(plain):.1f} tokens/s; median ratio "
                    f"{statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
