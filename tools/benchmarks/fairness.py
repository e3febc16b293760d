"""Measures how long short requests and a running stream wait beside one large request."""

import random
import statistics
from concurrent.futures import Future, ThreadPoolExecutor, wait

from harness.cli import MODEL, Args, Script
from harness.client import Json, Stream, seconds_for
from harness.servers import serving

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_FIRST_PAUSE = 0.3  # seconds
_PAUSES = 2  # a later pause is up to so many times the longest wait so far, and at least the first
_TOKENS_ALONE = 32  # that a stream gives before the long prompt comes


def new_tokens(count: int) -> list[int]:
    """Random tokens, which no prefix cache has."""
    return random.choices(range(1000, 30000), k=count)


def short_behind_large(name: str, url: str, large: Json, short: Json) -> None:
    """Sends short requests one at a time, at random moments, while the large one runs."""
    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        pending, pause = pool.submit(seconds_for, url, large), _FIRST_PAUSE
        while wait([pending], pause).not_done:
            waits.append(seconds_for(url, short))
            pause = _FIRST_PAUSE + random.uniform(0, _PAUSES * max(waits))
    seconds = pending.result()
    if not waits:
        raise SystemExit(f"{name} took only {seconds:.2f} s. Ask for a larger request.")
    print(
        f"Behind {name} ({seconds:.2f} s), {len(waits)} short requests waited "
        f"{statistics.median(waits) / seconds:.1%} of its time at the median, and "
        f"{max(waits) / seconds:.1%} at most ({max(waits):.2f} s; "
        f"{seconds_for(url, short):.2f} s alone)"
    )


def stream_beside_large(name: str, url: str, large: Json) -> None:
    # Sampled, since a greedy stream soon repeats itself, and drafts then give many tokens a step.
    options = {"prompt": new_tokens(8), "max_tokens": 2000, "ignore_eos": True, "temperature": 1}
    stream = Stream(url, large | options)
    pending: Future[float] | None = None
    with ThreadPoolExecutor(1) as pool:
        for count in stream:
            if count == _TOKENS_ALONE:
                pending = pool.submit(seconds_for, url, large)
            if pending is not None and pending.done():
                break
    if pending is None:
        raise SystemExit("The stream ended before the large request was sent.")
    alone, beside = stream.gaps[: _TOKENS_ALONE - 1], stream.gaps[_TOKENS_ALONE - 1 :]
    print(
        f"Beside {name} ({pending.result():.2f} s), a stream's gap was "
        f"{statistics.median(beside):.3f} s at the median, and {max(beside):.3f} s at most "
        f"({statistics.median(alone):.3f} s alone)"
    )


def prompts(url: str, args: Args) -> None:
    """Measures beside a long prompt, which is the first request that a fresh server sees."""
    completions, short = f"{url}/v1/completions", {"model": args.model, "max_tokens": 1}
    name = f"a prompt of {args.prompt_tokens:,} tokens"
    first, second = (short | {"prompt": new_tokens(args.prompt_tokens)} for _ in range(2))
    short_behind_large(name, completions, first, short | {"prompt": "Hi"})
    stream_beside_large(name, completions, second)


def embeddings(url: str, args: Args) -> None:
    inputs = [new_tokens(args.input_tokens) for _ in range(args.inputs)]
    short_behind_large(
        f"{args.inputs:,} embeddings of {args.input_tokens} tokens",
        f"{url}/v1/embeddings",
        {"model": args.embedder, "input": inputs},
        {"model": args.embedder, "input": "a cat"},
    )


def main(args: Args) -> None:
    for measure, model in ((prompts, args.model), (embeddings, args.embedder)):
        if args.url:
            measure(args.url, args)
        else:
            with serving(model) as gateway:
                measure(gateway.url, args)


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument(
        "url", nargs="?", help="It must serve both models. Default: start one for each."
    )
    script.add_argument("--model", default=MODEL)
    script.add_argument("--embedder", default=_EMBEDDER)
    script.add_count("--prompt-tokens", 7000, "Of the long prompt.")
    script.add_count("--inputs", 400, "To embed, in the large request.")
    script.add_count("--input-tokens", 250, "Of each input.")
    script.run(main)
