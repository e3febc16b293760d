"""The cpu backend, slowed so that tests can interrupt it, with faults that a request sets off.

A `cache_salt` of `crash` ends the process at that request's eighth token, every time. One of
`hang:FILE` stops the loop there, unless that file shows that it has done so before. The rank that
`HUNG_RANK` names stops at its fifth step.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from llm_engine.backends.cpu import CpuBackend
from llm_engine.engine import Engine
from llm_engine.execution.model_runner import ModelRunner
from llm_kvstore.bulk_client import BulkChannel

__all__ = ["CpuBackend"]

_step, _forward, _expect_yes = Engine.step, ModelRunner.forward, BulkChannel._expect_yes
_TOKEN_SECONDS = float(os.environ.get("TOKEN_SECONDS", 0))


def _faulty_step(engine):
    table = engine.scheduler.table
    for slot in engine.scheduler.running_queue.running.tolist():
        fault, _, file = (table.sequences[slot].request.cache_salt or "").partition(":")
        if table.length[slot] - table.prompt_length[slot] >= 8:
            if fault == "crash":
                os._exit(9)
            if fault == "hang" and not Path(file).exists():
                Path(file).touch()
                threading.Event().wait()
    return _step(engine)


def _slow_forward(runner, plan):
    if plan.number == 5 and sys.argv[-1] == os.environ.get("HUNG_RANK"):
        threading.Event().wait()
    time.sleep(0.01 + _TOKEN_SECONDS * int(plan.counts.sum()))
    return _forward(runner, plan)


def _faulty_yes(channel, deadline):
    """Kills a process in mid-transfer, if `FAULT_FILE` names it and this kind of thread."""
    _expect_yes(channel, deadline)
    with suppress(KeyError, FileNotFoundError):
        kind, pid = (path := Path(os.environ["FAULT_FILE"])).read_text().split()
        if threading.current_thread().name.startswith(kind):
            path.unlink()
            os.kill(int(pid), signal.SIGKILL)


CpuBackend.default_drafter = "none"  # so that a stream lasts as long as its tokens say
Engine.step, ModelRunner.forward, BulkChannel._expect_yes = _faulty_step, _slow_forward, _faulty_yes
