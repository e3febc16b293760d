"""Compares layouts of two ranks with one rank, on one core each and in alternating rounds."""

import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from harness.cli import Args, Script
from harness.rounds import alternate, compare

from llm_engine import LLM, SamplingParams
from llm_proto.speculation import SpeculativeConfig

LAYOUTS: dict[str, dict[str, Any]] = {
    "one": {"threads": 1},
    "tp2": {"threads": 1, "tensor_parallel_size": 2},
    "pp2": {"threads": 1, "pipeline_parallel_size": 2},
    "threads2": {"threads": 2},
}
_PROMPT, _OUTPUT = 32, 48
_CHILD = "--as-child"


def serve(model: str, layout: str) -> None:
    """Runs in a child. Reads numbers of streams from the parent, and answers with their rates."""
    if layout == "one":  # or its host's work would run on the idle core
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    params = SamplingParams(max_tokens=_OUTPUT, ignore_eos=True, temperature=0)
    llm = LLM(model, speculative_config=SpeculativeConfig("none"), **LAYOUTS[layout])
    with closing(llm), socket.socket(fileno=sys.stdin.fileno()) as parent:
        for streams in map(int, parent.makefile()):
            prompts = [random.sample(range(100, 30000), _PROMPT) for _ in range(streams)]
            began = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            parent.sendall(b"%f\n" % (streams * _OUTPUT / (time.perf_counter() - began)))


@contextmanager
def started(model: str, layout: str) -> Iterator[Callable[[int], float]]:
    """Runs the layout in a process. Yields a function from streams to output tokens a second."""

    def rate(streams: int) -> float:
        with suppress(ConnectionError):
            ours.sendall(b"%d\n" % streams)
            if answer := answers.readline():
                return float(answer)
        sys.exit(f"The engine of the layout {layout} has ended.")

    ours, theirs = socket.socketpair()  # the child's output is for its log
    with theirs:
        command = sys.executable, __file__, _CHILD, model, layout
        child = subprocess.Popen(command, stdin=theirs.fileno())
    with child, ours, ours.makefile() as answers:
        rate(2)  # warm-up
        yield rate


def main(args: Args) -> None:
    layouts = list(dict.fromkeys(["one", *args.only]))
    with ExitStack() as stack:
        engines = [stack.enter_context(started(args.model, layout)) for layout in layouts]
        sides = [partial(rate, args.streams) for rate in engines]
        baseline, *others = alternate(sides, args.rounds, swap=True)
    for layout, own in zip(layouts[1:], others, strict=True):
        print(f"{layout}: {compare(own, baseline, 'tokens/s')}")


if __name__ == "__main__" and sys.argv[1:2] == [_CHILD]:
    serve(*sys.argv[2:])
elif __name__ == "__main__":
    script = Script(__doc__)
    script.add_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    script.add_count("--streams", 1)
    script.add_argument("--only", nargs="+", choices=list(LAYOUTS)[1:], default=list(LAYOUTS)[1:])
    script.add_count("--rounds", 5)
    script.run(main)
