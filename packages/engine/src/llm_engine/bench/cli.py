"""The `engine-bench` command."""

import argparse
import json
import os
import sys
from pathlib import Path

from llm_engine.bench.settings import LatencySettings, ThroughputSettings
from llm_proto import flags
from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.logs import configure_logs
from llm_proto.settings import EngineSettings

_COMMANDS = {
    "latency": (LatencySettings, "Time one batch of requests, over and over."),
    "throughput": (ThroughputSettings, "Time many requests that arrive at once."),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="engine-bench", description="Benchmark the engine.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (kind, about) in _COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        flags.add_flags(command, {"workload": kind, "engine": EngineSettings})
        command.set_defaults(kind=kind)
    try:
        _run(parser.parse_args())
    except (SetupError, InvalidRequest) as error:
        sys.exit(f"engine-bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run(args: argparse.Namespace) -> None:
    values = flags.read_values(args, [args.kind, EngineSettings])
    bench, engine = flags.build(args.kind, values), flags.build(EngineSettings, values)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as in a worker
    from llm_engine.bench.report import benchmark, describe  # late, since it takes seconds

    configure_logs()
    results = benchmark(values["model"], engine, bench)
    print(describe(results))
    if bench.output_json is not None:
        try:
            Path(bench.output_json).write_text(json.dumps(results, indent=2) + "\n")
        except OSError as error:
            raise SetupError(f"Cannot write {bench.output_json}: {error.strerror}.") from None
