"""What a run leaves: results.jsonl, log.txt, and a line on the terminal for each result."""

import json
import threading
from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any

from gpu_check.plan import Job


class Status(StrEnum):
    """How a job ended."""

    OK = "ok"
    NOT_RUN = "not run"
    FAILED = "failed"
    OUT_OF_TIME = "out of time"


class Results:
    """Writes a run's results, from any thread and at once, since a run may be cut short."""

    def __init__(self, folder: Path) -> None:
        self.card: str | None = None
        self.counts: Counter[Status] = Counter()
        self._folder, self._lock = folder, threading.Lock()
        self._rates: dict[tuple[str | None, str], float] = {}

    def log(self, job: Job, line: str) -> None:
        self._append("log.txt", f"[{job.name}] {line}")

    def figure(self, stage: str, job: Job, figure: Mapping[str, Any]) -> None:
        values = dict(figure)
        self.card = values.pop("card", self.card)
        name = values.pop("figure")
        if rate := values.get("output_tokens_per_second"):
            self._rates[job.name, name] = rate
            if plain := self._rates.get((job.plain, name)):
                values["of_plain"] = rate / plain
        self._record(stage, job, {"figure": name, **values})
        print(f"  {name}: {_shown(values)}", flush=True)

    def outcome(self, stage: str, job: Job, status: Status, reason: str, seconds: float) -> None:
        self._record(stage, job, {"status": status, "reason": reason, "seconds": seconds})
        with self._lock:
            self.counts[status] += 1
        label = status if status in (Status.OK, Status.NOT_RUN) else status.upper()
        details = f": {reason}".replace("\n", "\n    ") if reason else ""
        print(f"{label} [{stage}] {job.name} ({seconds:.0f} s){details}", flush=True)

    def _record(self, stage: str, job: Job, values: Mapping[str, Any]) -> None:
        line = {"card": self.card, "stage": stage, "job": job.name, **values}
        self._append("results.jsonl", json.dumps(line))

    def _append(self, name: str, line: str) -> None:
        with self._lock, (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_shown(each)}" for key, each in value.items())
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return str(value)
