"""The `gateway` command. Its imports come late, so that they overlap with the worker's."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from llm_gateway.bench.cli import COMMANDS as BENCH_COMMANDS
from llm_gateway.fleet.local import LocalWorker, RemoteWorkers
from llm_gateway.ports import listen
from llm_gateway.settings import BatchSettings, ChatSettings, GatewaySettings, ModelSettings
from llm_proto import flags
from llm_proto.addresses import Address
from llm_proto.errors import SetupError
from llm_proto.logs import configure_logs
from llm_proto.settings import EngineSettings, TelemetrySettings
from llm_proto.traces import Tracer, find_collector


def main() -> None:
    parser = argparse.ArgumentParser(prog="gateway", description="Throughline's API server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    local: dict[str, type] = {"local worker": EngineSettings, "telemetry": TelemetrySettings}
    own: list[tuple[str, Callable[[dict[str, Any]], None], dict[str, type]]] = [
        ("serve", _serve, {"gateway": GatewaySettings, **local}),
        ("batch", _batch, {"batch": BatchSettings, **local}),
        ("chat", _chat, {"chat": ChatSettings}),
    ]
    for name, run, groups in own + BENCH_COMMANDS:
        command = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        flags.add_flags(command, groups)
        command.set_defaults(run=run, groups=list(groups.values()))
    args = parser.parse_args()
    try:
        values = flags.read_values(args, args.groups)
        configure_logs(flags.build(TelemetrySettings, values))
        args.run(values)
    except SetupError as error:
        sys.exit(f"gateway: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _serve(values: dict[str, Any]) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs, and over gRPC."""
    settings = flags.build(GatewaySettings, values)
    find_collector(collector := values.get("otlp_traces_endpoint"))  # so that a mistake shows now
    listeners = listen(settings)
    with _workers(values, settings) as workers:
        from llm_gateway.commands.serve import serve
        from llm_gateway.running import load_model

        model = load_model(values["model"], values.get("revision"), settings)
        serve(model, settings, listeners, workers, collector)


def _batch(values: dict[str, Any]) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    from llm_gateway.commands.batch import Batch
    from llm_gateway.running import load_model

    settings = flags.build(BatchSettings, values)
    batch = Batch(values["model"], settings)
    values.setdefault("log_level", "warning")  # a line for each request would bury the progress bar
    configure_logs(telemetry := flags.build(TelemetrySettings, values))
    with (
        _workers(values, settings) as workers,
        closing(Tracer("gateway", telemetry.otlp_traces_endpoint)) as tracer,
    ):
        batch.run(load_model(values["model"], values.get("revision"), settings), workers, tracer)


def _chat(values: dict[str, Any]) -> None:
    """Chat with a running gateway."""
    from llm_gateway.commands.chat import chat

    chat(flags.build(ChatSettings, values))


@contextmanager
def _workers(
    values: dict[str, Any], settings: ModelSettings
) -> Iterator[LocalWorker | RemoteWorkers]:
    engine = flags.build(EngineSettings, values)
    if not settings.worker:
        with LocalWorker(values["model"], engine, flags.build(TelemetrySettings, values)) as worker:
            yield worker
        return
    if unused := [flag for flag in flags.to_flags(engine) if not flag.startswith("--revision")]:
        raise SetupError(f"{unused[0]} has no effect with --worker. Give it to engine-worker.")
    yield RemoteWorkers([Address.parse(address) for address in settings.worker])
