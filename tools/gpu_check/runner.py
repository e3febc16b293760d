"""Runs the stages' jobs in turn, so that no crash or hang hides a later result."""

import math
import os
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpu_check import figures
from gpu_check.environment import carried_ptxas, find_sanitizer, job_environment
from gpu_check.plan import PROBE, SECOND_PROBE, Job, Need, Stage
from gpu_check.processes import run_until
from gpu_check.results import Results, Status

_MEMCHECK = (
    *("--tool=memcheck", "--error-exitcode=1", "--print-limit=20", "--launch-timeout=600"),
    "--report-api-errors=no",  # libraries try calls that they know may fail
)
_MEMCHECK_REFUSAL = "Device not supported"
_LOGGED_CHARACTERS = 2**18  # of a job, and then its last lines; a failed compile prints all its PTX
_LAST_LINES, _SHOWN_LINES = 40, 6


class _JobOutput:
    """Takes the lines that a job prints. With no stage, its figures go only to the log."""

    def __init__(self, results: Results, stage: str | None, job: Job) -> None:
        self.figures: list[dict[str, Any]] = []
        self.is_refused = False
        self._results, self._stage, self._job = results, stage, job
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self._room, self._unlogged = _LOGGED_CHARACTERS, 0

    def take(self, line: str) -> None:
        if self._stage and (figure := figures.parse(line)):
            self.figures.append(figure)
            self._results.figure(self._stage, self._job, figure)
            return
        self.is_refused |= Need.SANITIZER in self._job.needs and _MEMCHECK_REFUSAL in line
        self._last.append(line[:2000])
        self._room -= len(line) + len(self._job.name)
        if self._room > 0:
            self._results.log(self._job, line)
        else:
            self._unlogged += 1

    def conclude(self, status: int | None) -> tuple[Status, str]:
        last = list(self._last)
        if self._unlogged:
            for line in ["...", *last[-self._unlogged :]]:
                self._results.log(self._job, line)
        tail = [line[:160] for line in last[-_SHOWN_LINES:]]
        if self.is_refused:
            return Status.NOT_RUN, "compute-sanitizer does not support this device"
        if wrong := [each["figure"] for each in self.figures if not each.get("ok", True)]:
            return Status.FAILED, "; ".join(wrong[:5]) + "; ..." * (len(wrong) > 5)
        if status is None:
            return Status.OUT_OF_TIME, "\n".join(["it was ended", *tail])
        if status:
            return Status.FAILED, "\n".join([f"exit status {status}", *tail])
        return Status.OK, "" if self.figures else "".join(tail[-1:])  # pytest's summary


class JobRunner:
    """Runs jobs. Each may take its seconds, times `patience`, and what the earlier ones left."""

    def __init__(self, results: Results, scratch: Path, rehearse: bool, patience: float) -> None:
        self._deadline = time.monotonic()
        self._results, self._scratch = results, scratch
        self._rehearse, self._patience = rehearse, patience
        self._environment = job_environment(scratch, rehearse)
        self._sanitizer = None if rehearse else find_sanitizer()
        self._carried: Mapping[str, str] = {}
        self._card: Mapping[str, Any] = {}
        self._stop = threading.Event()

    def run(
        self, stages: Sequence[Stage], to_compile: Sequence[Job] = (), probe: Job = PROBE
    ) -> None:
        halt = "" if self._find_card(probe) else "the card stage failed"
        cores = len(os.sched_getaffinity(0))
        # Half of the cores stay free, so that the timed jobs keep theirs to themselves.
        spare = cores // 2 - 1 if self._card.get("can_compile_ahead") else 0
        with self._pool(max(spare, 1)) as compilers, self._pool(cores) as pool:
            for job in to_compile if spare > 0 else ():
                compilers.submit(self._compile, job)
            for stage in stages:
                if halt:
                    for job in stage.jobs:
                        self._results.outcome(stage.name, job, Status.NOT_RUN, halt, 0)
                elif not self._run_stage(stage, pool) and stage.is_vital:
                    halt = f"the {stage.name} stage failed"

    @contextmanager
    def _pool(self, size: int) -> Iterator[ThreadPoolExecutor]:
        """Yields a pool whose jobs all end when it is left, also by an exception."""
        pool = ThreadPoolExecutor(size)
        try:
            yield pool
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)

    def _find_card(self, probe: Job) -> bool:
        """Probes the GPU. Takes the carried ptxas only if needed, and once its code has run."""
        self._allow(probe.seconds)
        if not (found := self._run_job("card", probe)):
            return False
        self._card = found[0]
        self._allow(SECOND_PROBE.seconds)
        if not self._card["has_safe_ptxas"] and (carried := carried_ptxas(self._scratch)):
            self._carried = carried
            second = replace(SECOND_PROBE, arguments=probe.arguments)
            if (found := self._run_job("card", second)) and found[0]["has_safe_ptxas"]:
                self._card = found[0]
            else:
                self._carried = {}
        return True

    def _run_stage(self, stage: Stage, pool: ThreadPoolExecutor) -> bool:
        run = partial(self._run_job, stage.name)
        if stage.side_by_side:
            self._allow(stage.seconds)
            return None not in list(pool.map(run, stage.jobs))
        outcomes = []
        for job in stage.jobs:
            self._allow(job.seconds)
            outcomes.append(run(job))
        return None not in outcomes

    def _allow(self, seconds: float) -> None:
        self._deadline += seconds * self._patience

    def _run_job(self, stage: str, job: Job) -> list[dict[str, Any]] | None:
        """Runs a job and records its outcome. Returns its figures, if it passes."""
        start, output = time.monotonic(), _JobOutput(self._results, stage, job)
        if reason := self._unmet_needs(job) or (
            "no time was left" if start >= self._deadline else ""
        ):
            status = Status.NOT_RUN
        else:
            command = [sys.executable, *job.arguments]
            if Need.SANITIZER in job.needs and self._sanitizer:
                command = [self._sanitizer, *_MEMCHECK, *command]
            status, reason = output.conclude(
                run_until(command, self._variables(job), self._deadline, output.take, self._stop)
            )
        self._results.outcome(stage, job, status, reason, time.monotonic() - start)
        return output.figures if status is Status.OK else None

    def _compile(self, job: Job) -> None:
        """Compiles a job's kernels with no GPU in sight. If that fails, the job compiles them."""
        if not self._unmet_needs(job):
            variables = self._variables(job) | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            command = [sys.executable, *job.arguments, "--compile-ahead"]
            output = _JobOutput(self._results, None, replace(job, name=f"compiling {job.name}"))
            output.conclude(run_until(command, variables, math.inf, output.take, self._stop))

    def _unmet_needs(self, job: Job) -> str:
        if not self._card:
            return ""
        met = {
            Need.TWO_GPUS: self._rehearse or self._card["gpus"] > 1,
            Need.SAFE_PTXAS: self._rehearse or self._card["has_safe_ptxas"],
            Need.CARRIED_PTXAS: self._carried,
            Need.SANITIZER: self._rehearse or self._sanitizer,
        }
        reasons = [need.value for need in job.needs if not met[need]]
        if not self._rehearse and job.gigabytes > self._card["gigabytes"]:
            reasons.append(f"it needs a GPU with {job.gigabytes:g} GB")
        return ", and ".join(reasons)

    def _variables(self, job: Job) -> dict[str, str]:
        own_folder = tempfile.mkdtemp(dir=self._scratch)  # a job that is ended cannot clean up
        variables = {**self._environment, "TMPDIR": own_folder, **job.variables}
        if job.sees_one_gpu:
            visible = variables.get("CUDA_VISIBLE_DEVICES", "0")
            variables["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
        return variables if job.keeps_own_ptxas else {**variables, **self._carried}
