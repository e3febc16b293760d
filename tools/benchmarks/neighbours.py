"""Measures what other models cost a chat model in one gateway: while idle, and while one is busy.

It starts two gateways. The one that is not being timed is suspended, so it takes no time at all.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import psutil
from harness.cli import Args, Script
from harness.client import Stream, all_at_once, seconds_for
from harness.rounds import alternate, compare
from harness.servers import Gateway, serving

_OTHERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "openai/whisper-tiny",
)
_PASSAGES = [f"Passage {n}: " + "the river market opens late in winter, " * 8 for n in range(16)]
_SETTLING, _IDLE = 0.6, 5.0  # seconds


def chat_speed(gateway: Gateway, streams: int, tokens: int) -> float:
    """Output tokens a second."""

    def ask(number: int) -> int:
        body = {"messages": [{"role": "user", "content": f"Tell story number {number}."}]}
        options = {"max_tokens": tokens, "ignore_eos": True, "seed": number}
        return Stream(f"{gateway.url}/v1/chat/completions", body | options).read().output_tokens

    counts, seconds = all_at_once(ask, range(streams))
    return sum(counts) / seconds


def rerank_speed(gateway: Gateway, is_over: Callable[[], bool]) -> float:
    """Passages a second, of one call after another."""
    body, times = {"query": "when does the market open", "documents": _PASSAGES}, list[float]()
    while not times or not is_over():
        times.append(seconds_for(f"{gateway.url}/v1/rerank", body))
    return len(times) * len(_PASSAGES) / sum(times)


@contextmanager
def suspended(gateway: Gateway) -> Iterator[None]:
    """Stops a gateway's processes. After 3 s of that, it will connect to its workers anew."""
    first = psutil.Process(gateway.process.pid)
    processes = [first, *first.children(recursive=True)]
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        yield
    finally:
        for process in reversed(processes):
            process.send_signal(signal.SIGCONT)


def idle_use(gateway: Gateway) -> list[float]:
    """The percent of a core that each worker takes with nothing to do."""
    workers = [psutil.Process(worker["pid"]) for worker in gateway.admin()]
    before = [sum(worker.cpu_times()[:2]) for worker in workers]
    time.sleep(_IDLE)
    after = [sum(worker.cpu_times()[:2]) for worker in workers]
    return [100 * (end - start) / _IDLE for start, end in zip(before, after, strict=True)]


def both_busy(gateway: Gateway, streams: int, tokens: int) -> tuple[float, float]:
    """The speeds of chat and of reranking at once, each as a share of its speed alone."""
    chat_alone, end = chat_speed(gateway, streams, tokens), time.monotonic() + 1
    rerank_alone, done = rerank_speed(gateway, lambda: time.monotonic() > end), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reranking = pool.submit(rerank_speed, gateway, done.is_set)
        try:
            chat = chat_speed(gateway, streams, tokens)
        finally:
            done.set()
    return chat / chat_alone, reranking.result() / rerank_alone


def measure(args: Args) -> None:
    others = [f"--add-model={model}" for model in _OTHERS]
    with ExitStack() as stack:
        alone = stack.enter_context(serving(args.model))
        shared = stack.enter_context(serving(args.model, *others, workers=1 + len(others)))

        def timed(gateway: Gateway, other: Gateway, streams: int, tokens: int) -> float:
            gateway.wait_for_workers(len(gateway.admin()))
            time.sleep(_SETTLING)
            with suspended(other):
                return chat_speed(gateway, streams, tokens)

        rerank_speed(shared, lambda: True)
        for gateway in (alone, shared):
            chat_speed(gateway, 8, 8)
        print("Idle workers, in % of a core:", " ".join(f"{use:.1f}" for use in idle_use(shared)))
        loads = (1, args.tokens), (8, args.tokens // 2 or 1)
        for load in loads:
            sides = [partial(timed, shared, alone, *load), partial(timed, alone, shared, *load)]
            beside, by_itself = alternate(sides, args.rounds, swap=True)
            line = compare(beside, by_itself, "tokens/s")
            print(f"{load[0]} at once, beside three idle models and alone: {line}")
        for load in loads:
            shares = [both_busy(shared, *load) for _ in range(min(args.rounds, 3))]
            chat, rerank = map(median, zip(*shares, strict=True))
            print(
                f"{load[0]} at once, beside a busy reranker: chat keeps {chat:.0%} of its speed, "
                f"and reranking {rerank:.0%}; in all {chat + rerank:.0%}"
            )


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model()
    script.add_count("--rounds", 7)
    script.add_count("--tokens", 64, "Of one stream; each of eight has half as many.")
    script.run(measure)
