"""The `engine-worker` command."""

import argparse
import dataclasses
import faulthandler
import gc
import json
import os
import resource
import secrets
import signal
import sys
import threading
from typing import NoReturn

import anyio
import structlog

from llm_engine.worker.door import Door
from llm_engine.worker.settings import WorkerSettings
from llm_proto import flags
from llm_proto.errors import SetupError
from llm_proto.identity import Identity
from llm_proto.logs import configure_logs
from llm_proto.model_files import ModelFiles
from llm_proto.settings import EngineSettings, TelemetrySettings
from llm_proto.traces import Tracer
from llm_proto.wire import PROTOCOL_VERSION, messages

log = structlog.get_logger()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="engine-worker", description="Run a model for gateways.", allow_abbrev=False
    )
    groups = {"worker": WorkerSettings, "engine": EngineSettings, "telemetry": TelemetrySettings}
    flags.add_flags(parser, dict(groups))
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until it serves, it has nothing to hand off
    # Dumping gigabytes of core takes so long that a gateway would see a freeze, and not a crash.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faulthandler.enable()
    try:
        values = flags.read_values(args, list(groups.values()))
        worker, engine = flags.build(WorkerSettings, values), flags.build(EngineSettings, values)
        configure_logs(telemetry := flags.build(TelemetrySettings, values))
        door, tracer = Door(worker), Tracer("engine-worker", telemetry.otlp_traces_endpoint)
        if worker.supervised:
            threading.Thread(target=_exit_with_supervisor, args=[tracer], daemon=True).start()
        _run(values["model"], engine, worker, door, tracer)
    except SetupError as error:
        if not args.supervised:
            sys.exit(f"engine-worker: {error}")
        print(json.dumps({"error": str(error)}), flush=True)
        sys.exit(1)


def _run(
    model: str, settings: EngineSettings, worker: WorkerSettings, door: Door, tracer: Tracer
) -> None:
    # Torch's idle threads would otherwise spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # The imports come late: they take seconds, and a mistake in the flags should not wait for them.
    from llm_engine.startup import start_engine
    from llm_engine.worker.loop import EngineLoop
    from llm_engine.worker.placement import place
    from llm_engine.worker.service import WorkerService

    settings = place(settings, worker.data_parallel_rank, worker.data_parallel_size)
    engine = start_engine(files := ModelFiles(model, settings.revision), settings)
    identity = Identity.of(files)
    if settings.load_format == "dummy":
        identity = identity._replace(weights_sample=b"")
    welcome = messages.Welcome(
        protocol_version=PROTOCOL_VERSION,
        model=model,
        fingerprint=engine.scheduler.fingerprint,
        block_size=settings.block_size,
        worker_id=secrets.token_bytes(16),
        weights_digest=engine.weights_digest,
        **identity._asdict(),
        **dataclasses.asdict(engine.limits),
    )
    service = WorkerService(EngineLoop(engine, settings.max_num_queued_reqs), welcome, door, tracer)
    gc.freeze()  # or each full collection would walk all of torch, in the middle of a step

    def announce() -> None:
        if worker.supervised:
            print(json.dumps({"address": str(door.address)}), flush=True)
        else:
            log.info("worker ready", address=str(door.address))

    async def serve() -> NoReturn:
        # It exits from here: an orderly end would wait for the engine's thread, which may hang.
        try:
            await service.serve(settings.step_timeout, announce)
        except Exception:
            log.exception("the engine has failed")
            os._exit(1)
        tracer.close()
        os._exit(0)

    anyio.run(serve)


def _exit_with_supervisor(tracer: Tracer) -> None:
    """The pipe closes however the supervisor ends, SIGKILL included."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    tracer.close()
    os._exit(0)
