"""The cpu backend, slowed so that tests can interrupt it, with faults that a request sets off.

A `cache_salt` of `crash` ends the process at that request's eighth token, every time. One of
`hang:FILE` stops the loop there, unless that file shows that it has done so before.
"""

import os
import threading
import time
from pathlib import Path

from llm_engine.backends.cpu import CpuBackend
from llm_engine.engine import Engine

__all__ = ["CpuBackend"]

_step = Engine.step


def _faulty_step(engine):
    time.sleep(0.01)
    table = engine.scheduler.table
    for slot in engine.scheduler.running.tolist():
        fault, _, file = (table.sequences[slot].request.cache_salt or "").partition(":")
        if table.length[slot] - table.prompt_length[slot] >= 8:
            if fault == "crash":
                os._exit(9)
            if fault == "hang" and not Path(file).exists():
                Path(file).touch()
                threading.Event().wait()
    return _step(engine)


Engine.step = _faulty_step
