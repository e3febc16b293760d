"""The process of a rank that another has started. Its arguments come on standard input."""

import os
import signal
import time
from contextlib import suppress
from typing import NoReturn

import structlog

from llm_engine.exhaustion import out_of_memory_explained
from llm_engine.parallel.processes import RankLaunchArgs
from llm_engine.worker.cli import prepare_for_crashes
from llm_engine.worker.imports import lasting_imports
from llm_proto.cli import supervision
from llm_proto.errors import SetupError
from llm_proto.observability.logs import configure_logs

log = structlog.get_logger()

_PARENT_SECONDS = 2.0


def main() -> NoReturn:
    prepare_for_crashes()
    parent = os.getppid()
    launch_args = supervision.read_from_parent(RankLaunchArgs)
    supervision.end_with_supervisor(lambda: os._exit(1))
    configure_logs(launch_args.node.telemetry)

    def end(failure: str | None) -> NoReturn:
        """Exit. After a failure the parent should report it and end this rank, or it has hung."""
        if failure is not None:
            time.sleep(_PARENT_SECONDS)
            log.error("the worker has failed", cause=failure)
            if launch_args.node.is_worker and os.getppid() == parent:
                with suppress(OSError):
                    os.kill(parent, signal.SIGKILL)
        os._exit(0 if failure is None else 1)

    try:  # late, so that it ends with its parent from the start
        with out_of_memory_explained(), lasting_imports():
            from llm_engine.startup import run_rank
    except SetupError as error:
        log.error("a rank cannot start", rank=launch_args.rank, cause=str(error))
        os._exit(1)

    run_rank(launch_args, end)


if __name__ == "__main__":
    main()
