"""Compares a server that speculates with one that does not, on real text and in alternating rounds.

Every reply must be the same on both.
"""

import itertools
import secrets
import time
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from harness.cli import Args, Script
from harness.client import Reply, Stream, all_at_once
from harness.rounds import compare, take_turns
from harness.servers import serving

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
    """Messages that are sent in groups of `clients`, each for a reply of up to `tokens`."""

    messages: list[str]
    clients: int
    tokens: int
    temperature: float = 0

    def part(self, groups: int, number: int) -> "Workload":
        """At most so many groups, for the round `number`. Each goes on where the last one ended."""
        if (count := groups * self.clients) >= len(self.messages):
            return self
        endless, first = itertools.cycle(self.messages), count * number
        return self._replace(messages=list(itertools.islice(endless, first, first + count)))


WORKLOADS = {
    "edit": Workload(_EDITS, 1, 192),
    "chat": Workload(_QUESTIONS, 1, 96),
    "sampled": Workload(_QUESTIONS, 1, 96, 0.8),
    "chat2": Workload(_QUESTIONS, 2, 96),
    "chat4": Workload(_QUESTIONS, 4, 96),
    "chat8": Workload(_QUESTIONS, 8, 96),
    "chat32": Workload(_CHATS, 32, 64),
    "sampled32": Workload(_CHATS, 32, 64, 0.8),
    "prefill": Workload([_PROSE * 10] * 2, 2, 1),
}


def ask(url: str, work: Workload, seed: int, message: str) -> Reply:
    body = {
        "messages": [{"role": "user", "content": message}],
        "max_tokens": work.tokens,
        "temperature": work.temperature,
        "seed": seed,
        "cache_salt": secrets.token_hex(8),
    }
    return Stream(f"{url}/v1/chat/completions", body).read()


def rates(urls: list[str], work: Workload, number: int) -> list[float]:
    """Runs one round, in which the servers take turns at each group of requests.

    Returns each server's output tokens a second; prompt tokens, if a reply has only one token.
    """
    seconds, tokens = [0.0] * len(urls), 0
    for turn, start in enumerate(range(0, len(work.messages), work.clients), number):
        group = work.messages[start:][: work.clients]
        sides = [partial(all_at_once, partial(ask, url, work, number), group) for url in urls]
        replies, times = zip(*take_turns(sides, turn), strict=True)
        if any(each != replies[0] for each in replies):
            raise SystemExit(f"The replies differ: {replies}")
        tokens += sum(r.output_tokens if work.tokens > 1 else r.prompt_tokens for r in replies[0])
        seconds = [total + more for total, more in zip(seconds, times, strict=True)]
    return [tokens / total for total in seconds]


def main(args: Args) -> None:
    with ExitStack() as stack:
        urls = []
        for config in ["none", *args.speculative_config]:
            flags = [] if config == "default" else [f"--speculative-config={config}"]
            began = time.monotonic()
            urls.append(stack.enter_context(serving(args.model, *flags)).url)
            print(f"start-up, {config}: {time.monotonic() - began:.1f} s")
        rates(urls, Workload(["Tell me about bees."], 1, 48), 0)  # warm-up
        for name in args.only:
            rounds = [
                rates(urls, WORKLOADS[name].part(args.groups, n), n) for n in range(args.rounds)
            ]
            plain, *others = zip(*rounds, strict=True)
            for config, own in zip(args.speculative_config, others, strict=True):
                print(f"{name}, {config}: {compare(own, plain, 'tokens/s')}")


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model()
    script.add_argument(
        "--speculative-config",
        nargs="+",
        default=["default"],
        metavar="JSON",
        help="Each is a value of the server's flag, or default to leave that out.",
    )
    script.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    script.add_count("--rounds", 5)
    script.add_count("--groups", 8, "The most groups of requests in a round.")
    script.run(main)
