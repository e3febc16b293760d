"""Times the phases of an engine's start."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import psutil
from triton import knobs

from gpu_check.figures import report
from llm_engine.execution.model_runner import ModelRunner
from llm_engine.models.loading import ModelLoader

_PHASES = {
    "weights": (ModelLoader, "load"),
    "warm-up": (ModelRunner, "warm_up"),
    "graphs": (ModelRunner, "capture"),
}


@contextmanager
def timing_the_start(synchronize: Callable[[], None]) -> Iterator[None]:
    """Reports each phase's time. They are numbered, since sizing the pool has them too."""
    born = psutil.Process().create_time()
    phases, kernels = {"imports": time.time() - born}, Counter[str]()

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments, **options)
            synchronize()
            phases[f"{len(phases)}. {name}"] = time.perf_counter() - start
            return result

        return call

    def count(*, cache_hit: bool, **_: object) -> None:
        kernels["cached" if cache_hit else "compiled"] += 1

    with ExitStack() as patches:
        for name, (owner, method) in _PHASES.items():
            timer = timed(name, getattr(owner, method))
            patches.enter_context(mock.patch.object(owner, method, timer))
        knobs.compilation.listener = count
        yield
    report(
        "start",
        seconds=time.time() - born,
        phases=phases,
        kernels_compiled=kernels["compiled"],
        kernels_cached=kernels["cached"],
    )
