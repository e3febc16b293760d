"""The `gateway bench` and `gateway tune` commands. Every command imports this, so it is light."""

import signal
import sys
from collections.abc import Callable
from typing import Any

from llm_gateway.bench.settings import (
    BenchSettings,
    GoalSettings,
    RequestSettings,
    TuneSettings,
    WorkloadSettings,
)
from llm_proto.cli import flags
from llm_proto.cli.extras import require_extra
from llm_proto.settings import EngineSettings


def _bench(values: dict[str, Any]) -> None:
    """Measure the latency, throughput and goodput of an OpenAI-compatible server."""
    settings = flags.build(BenchSettings, values)
    require_extra("llm-gateway", "bench", "aiohttp", "rich", *["matplotlib"] * bool(settings.plot))
    from llm_gateway.bench.benchmark import Benchmark

    Benchmark(settings, *_shared(values)).run()


def _tune(values: dict[str, Any]) -> None:
    """Find the batch limits that sustain the most requests within latency bounds."""
    settings, engine = flags.build(TuneSettings, values), flags.build(EngineSettings, values)
    require_extra("llm-gateway", "bench", "aiohttp", "rich")
    from llm_gateway.bench.tuner import Tuner

    for each in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the server is ended too
        if signal.getsignal(each) == signal.SIG_DFL:
            signal.signal(each, lambda number, _: sys.exit(128 + number))
    Tuner(values["model"], engine, settings, *_shared(values)).run()


def _shared(values: dict[str, Any]) -> tuple[RequestSettings, WorkloadSettings, GoalSettings]:
    return (
        flags.build(RequestSettings, values),
        flags.build(WorkloadSettings, values),
        flags.build(GoalSettings, values),
    )


_SHARED = {"requests": RequestSettings, "workload": WorkloadSettings, "goal": GoalSettings}

# Each command's name, what runs it, and its groups of settings by title.
COMMANDS: list[tuple[str, Callable[[dict[str, Any]], None], dict[str, type]]] = [
    ("bench", _bench, {"runs": BenchSettings, **_SHARED}),
    ("tune", _tune, {"search": TuneSettings, **_SHARED, "engine": EngineSettings}),
]
