"""Compares layouts of two ranks with one rank, on one core each and in alternating rounds."""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any

from llm_engine import LLM, SamplingParams
from llm_proto.speculation import SpeculativeConfig

LAYOUTS: dict[str, dict[str, Any]] = {
    "one": {"threads": 1},
    "tp2": {"threads": 1, "tensor_parallel_size": 2},
    "pp2": {"threads": 1, "pipeline_parallel_size": 2},
    "threads2": {"threads": 2},
}
_PROMPT, _OUTPUT = 32, 48


def serve(model: str, layout: str, parent: Connection) -> None:
    if layout == "one":  # or its host's work would run on the idle core
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    params = SamplingParams(max_tokens=_OUTPUT, ignore_eos=True, temperature=0)
    llm = LLM(model, speculative_config=SpeculativeConfig("none"), **LAYOUTS[layout])
    while streams := parent.recv():
        prompts = [random.sample(range(100, 30000), _PROMPT) for _ in range(streams)]
        began = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        parent.send(streams * _OUTPUT / (time.perf_counter() - began))
    llm.close()


@contextmanager
def started(model: str, layout: str) -> Iterator[Callable[[int], float]]:
    """Gives a function from a number of streams to their output tokens a second."""

    def rate(streams: int) -> float:
        ours.send(streams)
        return float(ours.recv())

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(model, layout, theirs))
    process.start()
    theirs.close()
    with ours:
        rate(2)
        yield rate
        ours.send(0)
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=list(LAYOUTS)[1:], default=list(LAYOUTS)[1:])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rates: dict[str, list[float]] = {layout: [] for layout in ("one", *args.only)}
    with ExitStack() as stack:
        measures = {layout: stack.enter_context(started(args.model, layout)) for layout in rates}
        for number in range(args.rounds):
            for layout in list(rates)[:: -1 if number % 2 else 1]:
                rates[layout].append(measures[layout](args.streams))
    for layout, own in rates.items():
        ratios = sorted(a / b for a, b in zip(own, rates["one"], strict=True))
        print(
            f"{layout}: {statistics.median(own):.1f} tokens/s; median ratio "
            f"{statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        )


if __name__ == "__main__":
    main()
