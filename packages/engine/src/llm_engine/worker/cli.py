"""The `engine-worker` command."""

import argparse
import dataclasses
import gc
import json
import os
import signal
import socket
import sys
import threading
from dataclasses import dataclass
from typing import Annotated

from llm_proto import flags
from llm_proto.addresses import Address
from llm_proto.errors import SetupError
from llm_proto.logs import configure_logs
from llm_proto.settings import EngineSettings, Settings, TelemetrySettings
from llm_proto.traces import Tracer


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    listen: Annotated[str, "The HOST:PORT that gateways connect to."] = "127.0.0.1:50100"
    supervised: Annotated[
        bool,
        "Report the address, or why it cannot start, as a JSON line on standard output; "
        "and exit when standard input closes.",
    ] = False


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="engine-worker", description="Run a model for gateways.", allow_abbrev=False
    )
    groups = {"worker": WorkerSettings, "engine": EngineSettings, "telemetry": TelemetrySettings}
    flags.add_flags(parser, dict(groups))
    args = parser.parse_args()
    # It holds nothing worth saving, and its gateways see the stream end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        values = flags.read_values(args, list(groups.values()))
        worker, engine = flags.build(WorkerSettings, values), flags.build(EngineSettings, values)
        configure_logs(telemetry := flags.build(TelemetrySettings, values))
        listener = Address.parse(worker.listen).listen()
        tracer = Tracer("engine-worker", telemetry.otlp_traces_endpoint)
        if worker.supervised:
            threading.Thread(target=_exit_with_supervisor, args=[tracer], daemon=True).start()
        _run(values["model"], engine, listener, worker.supervised, tracer)
    except SetupError as error:
        if not args.supervised:
            sys.exit(f"engine-worker: {error}")
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


def _run(
    model: str, settings: EngineSettings, listener: socket.socket, supervised: bool, tracer: Tracer
) -> None:
    # Torch's idle threads would otherwise spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The imports come late: they take seconds, and a mistake in the flags should not wait for them.
    import anyio
    import structlog

    from llm_engine.startup import start_engine
    from llm_engine.worker.loop import EngineLoop
    from llm_engine.worker.service import WorkerService
    from llm_proto.model_files import ModelFiles
    from llm_proto.wire import PROTOCOL_VERSION, messages

    engine = start_engine(ModelFiles(model, settings.revision), settings)
    welcome = messages.Welcome(
        protocol_version=PROTOCOL_VERSION,
        model=model,
        fingerprint=engine.scheduler.fingerprint,
        block_size=settings.block_size,
        **dataclasses.asdict(engine.limits),
    )
    loop = EngineLoop(engine, settings.max_num_queued_reqs)
    gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
    if supervised:
        print(json.dumps({"address": str(Address.of(listener))}), flush=True)
    else:
        structlog.get_logger().info("worker ready", address=str(Address.of(listener)))
    service = WorkerService(loop, welcome, tracer)
    anyio.run(service.serve, listener)


def _exit_with_supervisor(tracer: Tracer) -> None:
    """The pipe closes however the supervisor ends, SIGKILL included."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    tracer.close()
    os._exit(0)
