"""Runs a command until a deadline, and then ends every process that it started."""

import os
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpu_check import ROOT

_GRACE_SECONDS = 4.0
_POLL_SECONDS = 0.05


def run_until(
    command: Sequence[str],
    environment: Mapping[str, str],
    deadline: float,
    on_line: Callable[[str], None],
    stop: threading.Event,
) -> int | None:
    """Returns the exit status, or None if the deadline or `stop` came first."""
    # Ranks and servers leave the process group, and outlive their parents. They all inherit this.
    mark = f"GPU_CHECK_{uuid.uuid4().hex}"
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env={**environment, mark: "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        process_group=0,
    )

    def read() -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for line in filter(None, map(str.rstrip, lines)):
                on_line(line)

    (reader := threading.Thread(target=read, daemon=True)).start()
    try:
        while (status := process.poll()) is None and time.monotonic() < deadline:
            if stop.wait(_POLL_SECONDS):
                break
        if status is None:
            process.send_signal(signal.SIGINT)  # so that it says where it was
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        return status
    finally:
        _kill(process.pid, mark)
        process.poll()
        reader.join(_GRACE_SECONDS)


def _kill(group: int, mark: str) -> None:
    """Kills a job's processes and waits, so that the next job finds the GPU's memory free."""
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    deadline, dying = time.monotonic() + _GRACE_SECONDS, {group}
    while time.monotonic() < deadline:
        for pid in _marked(mark):
            dying.add(pid)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if not (dying := set(filter(is_running, dying))):
            return
        time.sleep(_POLL_SECONDS)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def _marked(mark: str) -> list[int]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"{mark}=".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found
