"""The process of a rank that another has started. It reads its job from standard input."""

import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import structlog

from llm_engine.worker.cli import prepare_for_crashes
from llm_engine.worker.imports import lasting_imports
from llm_proto import supervision
from llm_proto.logs import configure_logs

if TYPE_CHECKING:
    from llm_engine.parallel.processes import Job

log = structlog.get_logger()

_PARENT_SECONDS = 2.0


def main() -> NoReturn:
    prepare_for_crashes()
    parent = os.getppid()
    job: Job = pickle.load(sys.stdin.buffer)
    supervision.end_with_supervisor(lambda: os._exit(1))
    configure_logs(job.node.telemetry)

    def end(failure: str | None) -> NoReturn:
        """Its parent reports a failure, and ends it. One that does not has hung."""
        if failure is not None:
            time.sleep(_PARENT_SECONDS)
            log.error("the worker has failed", cause=failure)
            if job.node.is_worker and os.getppid() == parent:
                with suppress(OSError):
                    os.kill(parent, signal.SIGKILL)
        os._exit(0 if failure is None else 1)

    with lasting_imports():  # late, so that it ends with its parent from the start
        from llm_engine.startup import follow

    follow(job, end)


if __name__ == "__main__":
    main()
